// The HTTP API. The token comes in the link's fragment, which no server log sees, and stays in this tab.
export function keepToken(token) {
  sessionStorage.setItem("token", token)
}

export const hasToken = () => Boolean(sessionStorage.getItem("token"))

function takeTokenFromLink() {
  const given = new URLSearchParams(location.hash.slice(1)).get("token")
  if (!given) return false
  keepToken(given)
  history.replaceState(null, "", location.pathname)
  return true
}

takeTokenFromLink()
// A new link opened in the same tab differs only in its fragment, so the browser loads nothing by itself.
onhashchange = () => takeTokenFromLink() && location.reload()

async function send(path, options) {
  const headers = { authorization: `Bearer ${encodeURI(sessionStorage.getItem("token") ?? "")}` }
  const response = await fetch(`api/${path}`, { headers, ...options })
  if (!response.ok) throw Object.assign(new Error((await response.json()).error), { status: response.status })
  return response
}

export const api = async (path, query = {}, method = "GET") => (await send(`${path}?${new URLSearchParams(query)}`, { method })).json()

// EventSource cannot send a token, so the stream is read here. Silence means that the connection is dead.
export async function* events() {
  const silence = new AbortController()
  let timer
  const wind = () => (clearTimeout(timer), (timer = setTimeout(() => silence.abort(), 25_000)))
  try {
    wind()
    const reader = (await send("events", { signal: silence.signal })).body.pipeThrough(new TextDecoderStream()).getReader()
    for (let rest = "", chunk; !(chunk = await reader.read()).done; wind()) {
      const messages = (rest + chunk.value).split("\n\n")
      rest = messages.pop()
      for (const found of messages.map((message) => /^event: (\w+)\ndata: (.*)$/s.exec(message)))
        if (found) yield [found[1], JSON.parse(found[2])]
    }
  } finally {
    clearTimeout(timer)
    silence.abort()
  }
}
