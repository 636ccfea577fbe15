import { api, events, hasToken, keepToken } from "./client.js"
import { bars, curve, el, ladder, levelAt, momentClass, seriesClass, seriesName, span, usd } from "./draw.js"

const $ = (id) => document.getElementById(id)
const STEPS = { "6h": 24, "24h": 24, "7d": 28, "30d": 30 }
const page = { live: new Map(), past: [], cursor: null, liveShown: 25, pastShown: 15, budgetsShown: 20, open: null, mayAbort: false }

// At most one run of `work` at a time, with a pause after each. A call meanwhile is made up for.
function paced(work, pause) {
  let busy = false
  let again = false
  return async function ask() {
    if (busy) return void (again = true)
    busy = true
    await work().catch(() => {}) // The status line already says when the bus is away.
    setTimeout(() => {
      busy = false
      if (again) (again = false), ask()
    }, pause)
  }
}

const percentOf = (run) => (run.budget_usd ? (100 * run.cost_usd) / run.budget_usd : 0)
const costOf = (run) => usd(run.cost_usd) + (run.incomplete || run.unpriced_models.length ? "+" : "")
const labelsOf = (labels) => Object.entries(labels).map((pair) => pair.join("=")).join("  ")
const words = (name) => name.replaceAll("_", " ")

function badge(run) {
  const level = run.state === "running" ? run.notices.at(-1) : null
  const text = level ?? (run.state === "failed" && run.reason ? run.reason : run.state)
  return el("span", { class: `badge ${level ?? run.state}` }, words(text))
}

// Rows are kept and moved, not made anew, so that focus and a click in progress survive an update.
function showRuns(list, runs) {
  const rows = new Map([...list.children].map((row) => [row.dataset.run, row]))
  const focused = document.activeElement
  runs.forEach((run, index) => {
    const row = rows.get(run.run_id) ?? el("li", { "data-run": run.run_id }, el("button"))
    rows.delete(run.run_id)
    const age = span((Date.now() - Date.parse(run.started_at)) / 1000)
    if (row.run !== run)
      row.firstChild.replaceChildren(
        el("span", { class: "id" }, run.run_id.slice(0, 16)),
        el("span", { class: "labels soft" }, labelsOf(run.labels)),
        ladder(run.cost_usd, run.budget_usd),
        el("span", { class: "cost" }, costOf(run), run.budget_usd && el("span", { class: "soft" }, ` / ${usd(run.budget_usd)}`)),
        badge(run),
        el("span", { class: "age soft" }),
      )
    row.run = run
    row.firstChild.lastChild.textContent = run.state === "running" ? age : `${age} ago`
    if (list.children[index] !== row) list.insertBefore(row, list.children[index])
  })
  rows.forEach((row) => row.remove())
  if (focused !== document.activeElement && focused.isConnected) focused.focus({ preventScroll: true })
}

function showAllRuns() {
  // By level and then by age, so that the runs in trouble come first and the rest hold still.
  const rung = (run) => ["ok", "info", "warning", "critical", "exhausted"].indexOf(levelAt(percentOf(run)))
  const live = [...page.live.values()].sort((a, b) => rung(b) - rung(a) || (a.started_at < b.started_at ? 1 : -1))
  showRuns($("live-runs"), live.slice(0, page.liveShown))
  showRuns($("past-runs"), page.past.slice(0, page.pastShown))
  $("live-count").textContent = live.length ? live.length.toLocaleString() : ""
  $("no-live").hidden = live.length > 0
  $("more-live").hidden = live.length <= page.liveShown
  $("more-past").hidden = page.cursor === null
  $("past").hidden = !page.past.length
  $("empty").hidden = live.length + page.past.length > 0
}

const loadPast = paced(async () => {
  const answer = await api("runs", { state: "ended", limit: page.pastShown })
  Object.assign(page, { past: answer.runs, cursor: answer.next_cursor })
  showAllRuns()
}, 0)

async function loadLive() {
  const live = new Map()
  for (let cursor; cursor !== null; ) {
    const answer = await api("runs", { state: "running", limit: 1000, ...(cursor && { cursor }) })
    for (const run of answer.runs) live.set(run.run_id, run)
    cursor = answer.next_cursor
  }
  page.live = live
}

const loadSpend = paced(async () => {
  const [by, range] = [$("by").value, $("range").value]
  const spend = await api("spend", { by, range, utc_offset_min: -new Date().getTimezoneOffset() })
  const known = new Set([...$("by").options].map((option) => option.value))
  for (const name of spend.dimensions) if (!known.has(name)) $("by").append(el("option", { value: name }, name.replace("label:", "")))
  $("total").textContent = usd(spend.total_usd)
  $("chart").replaceChildren(bars(spend, STEPS[range], $("chart").clientWidth))
  const entry = (each, rank) => el("li", { class: seriesClass(each, rank) }, seriesName(each), el("span", { class: "soft" }, ` ${usd(each.total_usd)}`))
  $("legend").replaceChildren(...spend.series.map(entry))
}, 1000)

function budgetRow(budget, copy) {
  const until = (time) => span((Date.parse(time) - Date.now()) / 1000)
  const state = budget.paused ? "paused" : budget.observe ? "observing" : null
  const name = budget.name + (copy === budget ? "" : ` · ${copy.value ?? `no ${budget.per}`}`)
  const outlook = copy.spent_usd >= copy.limit_usd ? "spent" : copy.runs_out_at && `runs out in ${until(copy.runs_out_at)}`
  return el("li", {},
    el("div", { class: "line-up" },
      el("strong", {}, name, " ", state && el("span", { class: `badge ${state}` }, state)),
      el("span", {}, usd(copy.spent_usd), el("span", { class: "soft" }, ` / ${usd(copy.limit_usd)}`))),
    ladder(copy.spent_usd, copy.limit_usd, budget.grace_percent),
    el("div", { class: "line-up soft" },
      el("span", {}, [`${usd(copy.usd_per_hour)} an hour`, outlook].filter(Boolean).join(" · ")),
      el("span", {}, budget.resets_at ? `resets in ${until(budget.resets_at)}` : "never resets")))
}

const loadBudgets = paced(async () => {
  const { budgets, next_cursor } = await api("budgets", { limit: page.budgetsShown })
  const rows = budgets.flatMap((budget) => {
    const more = budget.copy_count - budget.copies.length
    const rest = more > 0 ? [el("li", { class: "hint" }, `${more.toLocaleString()} more of ${budget.name}, further from their limits`)] : []
    return [...(budget.copies.length ? budget.copies : [budget]).map((copy) => budgetRow(budget, copy)), ...rest]
  })
  $("budget-list").replaceChildren(...rows)
  $("no-budgets").hidden = budgets.length > 0
  $("more-budgets").hidden = next_cursor === null
}, 1000)

const loadDetail = paced(async () => {
  const run = page.open && (await api(`runs/${page.open}`))
  if (!run || run.run_id !== page.open) return
  const moments = run.timeline.filter(({ kind }) => ["notice", "saved", "abort", "ended"].includes(kind))
  $("detail-title").replaceChildren(el("span", { class: "id" }, run.run_id), " ", badge(run))
  $("curve").replaceChildren(curve(run, moments, $("curve").clientWidth))
  const said = (step) => words(step.kind === "notice" ? step.detail : step.kind === "saved" ? "state saved" : `${step.kind}: ${step.detail}`)
  $("moments").replaceChildren(...moments.slice(-12).map((step) => el("li", { class: momentClass(step) }, said(step))))
  const facts = {
    Cost: costOf(run) + (run.budget_usd ? ` of ${usd(run.budget_usd)}` : ""),
    Tokens: Object.entries(run.tokens).map(([kind, count]) => `${count.toLocaleString()} ${words(kind)}`).join(", "),
    Started: new Date(run.started_at).toLocaleString(),
    Runtime: run.runtime,
    Labels: labelsOf(run.labels),
    Unpriced: run.unpriced_models.join(", "),
    Incomplete: run.incomplete && "Usage was cut off, so the bill may be higher.",
    Error: run.error,
  }
  $("facts").replaceChildren(...Object.entries(facts).flatMap(([name, text]) => (text ? [el("dt", {}, name), el("dd", {}, text)] : [])))
  $("abort").hidden = !page.mayAbort || run.state !== "running"
}, 200)

function armAbort(armed) {
  $("abort").dataset.armed = armed
  $("abort").textContent = armed ? "Press again to abort" : "Abort this run"
}

function openRun({ target }) {
  page.open = target.closest("li")?.dataset.run
  if (!page.open) return
  for (const id of ["curve", "moments", "facts", "problem"]) $(id).replaceChildren()
  $("detail-title").textContent = page.open
  $("abort").hidden = true
  armAbort(false)
  $("detail").showModal()
  loadDetail()
}

function say(text, tone) {
  Object.assign($("status"), { textContent: text, className: tone })
}

async function onStatus({ connected, loaded }) {
  if (!connected) return say("The bus is unreachable; retrying", "exhausted")
  if (!loaded) return say("Loading…", "warning")
  await Promise.all([loadLive(), loadSpend(), loadBudgets(), loadDetail()])
  await loadPast()
  showAllRuns()
  say("Live", "ok")
}

function onRuns(runs) {
  for (const run of runs) {
    page.past = page.past.filter(({ run_id }) => run_id !== run.run_id)
    if (run.state === "running") page.live.set(run.run_id, run)
    else page.live.delete(run.run_id), page.past.unshift(run)
    if (run.run_id === page.open) loadDetail()
    if (page.past.length > page.pastShown) page.past.pop(), (page.cursor ??= 0)
  }
  showAllRuns()
  loadSpend()
  loadBudgets()
}

async function follow() {
  try {
    page.mayAbort = (await api("session")).may_abort
    $("sign-in").hidden = true
    document.querySelector("main").hidden = false
    for await (const [name, data] of events()) await (name === "status" ? onStatus : onRuns)(data)
  } catch (error) {
    if (error.status === 401) {
      $("sign-in").hidden = false
      document.querySelector("main").hidden = true
      $("refused").hidden = !hasToken()
      $("detail").close()
      $("token").focus()
      return say("Not signed in", "warning")
    }
  }
  say("Reconnecting…", "exhausted")
  setTimeout(follow, 1000)
}

$("sign-in").onsubmit = (event) => (event.preventDefault(), keepToken($("token").value.trim()), follow())
$("by").onchange = $("range").onchange = loadSpend
$("live-runs").onclick = $("past-runs").onclick = openRun
$("detail").onclose = () => (page.open = null)
$("more-live").onclick = () => ((page.liveShown += 100), showAllRuns())
$("more-past").onclick = () => ((page.pastShown = Math.min(1000, page.pastShown + 50)), loadPast())
$("more-budgets").onclick = () => ((page.budgetsShown = Math.min(1000, page.budgetsShown + 50)), loadBudgets())
$("abort").onkeydown = (event) => void (event.repeat && event.preventDefault()) // A held key must not confirm.
$("abort").onclick = () => {
  const confirmed = $("abort").dataset.armed === "true"
  armAbort(!confirmed)
  if (!confirmed) return
  $("problem").replaceChildren()
  api(`runs/${page.open}/abort`, {}, "POST").then(
    () => ($("abort").textContent = "Abort requested"),
    (error) => ($("problem").textContent = error.message),
  )
}
onresize = () => (loadSpend(), loadDetail())
setInterval(() => $("status").className === "ok" && (showAllRuns(), loadSpend(), loadBudgets()), 10_000)
follow()
