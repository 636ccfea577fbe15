// The gate that spendbus loads into OpenCode. It only forwards: the runner, across a socket, makes every decision.
import net from "node:net"
import readline from "node:readline"

export default {
  id: "spendbus",
  async setup({ options, session, tool, event }) {
    const socket = net.connect(options.socket)
    const waiting = new Map()
    let count = 0

    const whole = (_, value) => (typeof value === "string" ? value.toWellFormed() : value)
    const tell = (message) => socket.write(JSON.stringify(message, whole) + "\n")
    const ask = async (message) => {
      const answer = await new Promise((resolve) => {
        if (socket.destroyed) return resolve({ error: "The runner is gone." })
        waiting.set(++count, resolve)
        tell({ ...message, ask: count })
      })
      if (answer.error) throw new Error(answer.error)
      return answer
    }
    readline.createInterface({ input: socket }).on("line", (line) => {
      const answer = JSON.parse(line)
      waiting.get(answer.ask)(answer)
      waiting.delete(answer.ask)
    }).on("error", () => {})
    socket.on("close", () => waiting.forEach((resolve) => resolve({ error: "The runner is gone." })))

    const gate = async ({ sessionID, model, kind = "primary" }, more) =>
      ask({ type: "gate", session: await session.get({ sessionID }), model, kind, ...more })

    // Only `context` can add to a request, but only `model.request` comes before every one.
    const admitted = new Set()
    await session.hook("context", async (request) => {
      const { messages } = request
      const last = messages.findLast(({ role }) => role === "assistant")
      const finished = last?.content.every(({ type }) => type !== "tool-call")
      const { notices } = await gate(request, { messages: messages.length, finished })
      for (const [at, text] of notices.reverse()) messages.splice(at, 0, { role: "user", content: [{ type: "text", text }] })
      admitted.add(request.sessionID)
    })
    await session.hook("model.request", async (request) => {
      if (request.kind !== "primary" || !admitted.delete(request.sessionID)) await gate(request)
    })

    // OpenCode books a call only when its tools have finished, so the provider's own usage is passed on as it streams.
    await session.hook("http.response", (exchange) => {
      const { response, sessionID, kind } = exchange
      const call = { session_id: sessionID, kind }
      tell({ type: "response", ...call, status: response.status })
      if (!response.ok || !response.body) return
      const reader = response.body.getReader()
      const decoder = new TextDecoder()
      let rest = ""
      const body = new ReadableStream({
        async pull(controller) {
          const { done, value } = await reader.read().catch((error) => {
            tell({ type: "end", ...call, cut: true })
            throw error
          })
          const lines = (rest + (done ? "\n" : decoder.decode(value, { stream: true }))).split("\n")
          rest = lines.pop()
          for (const line of lines) if (/"usage(Metadata)?"\s*:\s*\{/.test(line)) tell({ type: "usage", ...call, line })
          if (!done) return controller.enqueue(value)
          tell({ type: "end", ...call })
          controller.close()
        },
        cancel(reason) {
          tell({ type: "end", ...call })
          return reader.cancel(reason)
        },
      })
      exchange.response = new Response(body, response)
    })

    if (options.tool) {
      const execute = (input) => ask({ type: "save", input })
      await tool.transform((tools) => tools.add({ ...options.tool, options: { codemode: false }, execute }))
    } else {
      await tool.hook("execute.after", ({ tool, status, input }) => {
        if (tool === options.own_tool && status === "completed") tell({ type: "save", input })
      })
    }

    const forward = async () => {
      for await (const { type, data } of event.subscribe())
        if (options.events.includes(type)) tell({ type: "event", name: type, data })
    }
    forward().catch(() => {}) // The runner also polls, so it loses nothing but promptness.
    return () => void socket.destroy()
  },
}
