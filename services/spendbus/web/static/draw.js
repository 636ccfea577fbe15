// Elements and charts. Text only ever enters the page as text nodes, so a label cannot become markup.
const SVG = new Set(["svg", "g", "rect", "line", "path", "circle", "text", "title"])
export const RUNGS = [[50, "info"], [75, "warning"], [90, "critical"], [100, "exhausted"]]

export function el(tag, attributes, ...children) {
  const node = SVG.has(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag)
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (name === "style") Object.assign(node.style, value)
    else node.setAttribute(name, value)
  }
  node.append(...children.flat().filter((child) => child || child === 0))
  return node
}

const money = (places) => new Intl.NumberFormat("en-US", { style: "currency", currency: "USD", maximumFractionDigits: places })
const [CENTS, SMALL] = [money(2), money(4)]
export const usd = (amount) => (amount && amount < 0.01 ? SMALL : CENTS).format(amount)

export function span(seconds) {
  const [unit, size] = [["d", 86400], ["h", 3600], ["min", 60]].find(([, size]) => seconds >= size * 1.5) ?? ["s", 1]
  return `${Math.round(Math.max(0, seconds) / size)} ${unit}`
}

export const levelAt = (percent) => RUNGS.findLast(([rung]) => percent >= rung)?.[1] ?? "ok"

export function ladder(spent, limit, grace = 15) {
  const percent = limit ? (100 * spent) / limit : 0
  const along = (at) => `${Math.min(100, (100 * at) / (100 + grace))}%`
  const ticks = RUNGS.map(([at]) => el("span", { class: at === 100 ? "tick limit" : "tick", style: { left: along(at) } }))
  const meaning = { role: "img", "aria-label": `${Math.floor(percent)}% of the budget` }
  return el("span", { class: `ladder ${levelAt(percent)}`, ...meaning }, el("span", { class: "fill", style: { width: along(percent) } }), ticks)
}

function frame(width, height, top, label) {
  const [left, bottom] = [56, height - 22]
  const y = (amount) => bottom - ((bottom - 8) * amount) / top
  const svg = el("svg", { viewBox: `0 0 ${width} ${height}`, height, role: "img", "aria-label": label })
  const rule = (amount, kind) =>
    svg.append(
      el("line", { class: kind, x1: left, x2: width, y1: y(amount), y2: y(amount) }),
      el("text", { x: left - 8, y: y(amount) + 4, "text-anchor": "end" }, usd(amount)),
    )
  const under = (x, text, anchor = "middle") => svg.append(el("text", { x, y: height - 4, "text-anchor": anchor }, text))
  return { svg, left, y, rule, under }
}

export const seriesName = (series) => (series.other ? "other" : (series.name ?? "no label"))
export const seriesClass = (series, index) => (series.other ? "rest" : series.name === null ? "none" : `s${index}`)

export function bars({ series, start_s, step_s, total_usd }, steps, width) {
  const sums = Array.from({ length: steps }, (_, index) => series.reduce((sum, each) => sum + each.usd[index], 0))
  const quarter = Math.max(...sums, 0.04) / 4
  const power = 10 ** Math.floor(Math.log10(quarter))
  const unit = power * [1, 2, 2.5, 5, 10].find((times) => times * power >= quarter)
  const { svg, left, y, rule, under } = frame(width, 230, unit * 4, `Spend over time, ${usd(total_usd)} in all`)
  for (let line = 0; line <= 4; line++) rule(unit * line, "grid")
  const slot = (width - left) / steps
  const form = step_s >= 6 * 3600 ? { month: "short", day: "numeric" } : { hour: "2-digit", minute: "2-digit" }
  const every = 4 * Math.ceil(18 / slot)
  sums.forEach((_, index) => {
    const at = new Date((start_s + index * step_s) * 1000)
    let base = 0
    series.forEach((each, rank) => {
      const amount = each.usd[index]
      if (amount <= 0) return
      const box = { x: left + slot * (index + 0.14), width: slot * 0.72, y: y(base + amount), height: y(base) - y(base + amount) }
      const hint = el("title", {}, `${at.toLocaleString()}\n${seriesName(each)}: ${usd(amount)}`)
      svg.append(el("rect", { class: `bar ${seriesClass(each, rank)}`, ...box }, hint))
      base += amount
    })
    if (index % every === 1) under(left + slot * (index + 0.5), at.toLocaleString([], form))
  })
  return svg
}

export const momentClass = ({ kind, detail }) => (kind === "notice" ? detail : kind)

export function curve(run, moments, width) {
  const budget = run.budget_usd ?? 0
  const { svg, left, y, rule, under } = frame(width, 240, Math.max(budget * 1.2, run.cost_usd * 1.05, 0.01), "The run's cost over time")
  const began = Date.parse(run.started_at)
  const length = Math.max(run.duration_s * 1000, 1)
  const x = ({ time }) => left + ((width - left - 8) * (Date.parse(time) - began)) / length
  rule(0, "grid")
  if (budget >= run.cost_usd / 2) for (const [percent, level] of RUNGS) rule((budget * percent) / 100, `rung ${level}`)
  else rule(run.cost_usd, "grid")
  const path = `M${left},${y(0)}` + run.timeline.map((step) => `H${x(step)}V${y(step.cost_usd)}`).join("")
  svg.append(el("path", { class: "area", d: `${path}V${y(0)}Z` }), el("path", { class: "line", d: path }))
  for (const step of moments) {
    const hint = el("title", {}, `${step.kind} ${step.detail} at ${usd(step.cost_usd)}`)
    svg.append(el("circle", { class: `mark ${momentClass(step)}`, cx: x(step), cy: y(step.cost_usd), r: 6 }, hint))
  }
  under(left, "start", "start")
  under(width - 8, span(run.duration_s), "end")
  return svg
}
