//! The times as an SVG: a dot for each sample and a tick for the median, on a logarithmic axis.

use super::report::{Report, percentile};

const LEFT: f64 = 310.0;
const PLOT: f64 = 560.0;
const TOP: f64 = 96.0;
const LINE: f64 = 20.0;

fn text(x: f64, y: f64, anchor: &str, words: &str) -> String {
    let words = words.replace('&', "&amp;").replace('<', "&lt;");
    format!(r#"<text x="{x:.1}" y="{y:.1}" text-anchor="{anchor}">{words}</text>"#)
}

fn upright(x: f64, from: f64, to: f64, colour: &str) -> String {
    format!(r#"<path d="M{x:.1} {from:.1}V{to:.1}" stroke="{colour}" stroke-width="1.5"/>"#)
}

pub(super) fn draw(report: &Report) -> String {
    let rows: Vec<_> = report
        .series
        .iter()
        .filter(|(row, series)| row.unit() == "ms" && !series.samples.is_empty())
        .collect();
    let powers = || rows.iter().flat_map(|(_, series)| &series.samples).map(|sample| sample.log10());
    let first = powers().reduce(f64::min).unwrap_or(0.0).floor();
    let last = powers().fold(first + 1.0, f64::max).ceil();
    let x = |milliseconds: f64| LEFT + PLOT * (milliseconds.log10() - first) / (last - first);
    let bottom = TOP + LINE * rows.len() as f64;

    let mut parts: Vec<String> = (1..)
        .zip(report.conditions())
        .map(|(at, line)| text(12.0, 18.0 * f64::from(at), "start", &line))
        .collect();
    for milliseconds in (first as i32..=last as i32).map(|power| 10f64.powi(power)) {
        parts.push(upright(x(milliseconds), TOP - 12.0, bottom - 8.0, "#ddd"));
        parts.push(text(x(milliseconds), TOP - 18.0, "middle", &format!("{milliseconds} ms")));
    }
    for (at, (row, series)) in (0..).zip(&rows) {
        let (y, colour) = (TOP + LINE * f64::from(at), if row.is_peer() { "#d9730d" } else { "#0b6bcb" });
        let median = percentile(&series.samples, 50).unwrap_or_default();
        let dot = |&sample: &f64| {
            format!(r#"<circle cx="{:.1}" cy="{y}" r="3.5" fill="{colour}" opacity=".4"/>"#, x(sample))
        };
        parts.extend(series.samples.iter().map(dot));
        parts.push(upright(x(median), y - 7.0, y + 7.0, "#000"));
        parts.push(text(LEFT - 12.0, y + 4.0, "end", row.label()));
        parts.push(text(LEFT + PLOT + 80.0, y + 4.0, "end", &format!("{median:.1} ms")));
    }
    let size = format!(r#"width="{}" height="{}""#, LEFT + PLOT + 92.0, bottom + 4.0);
    let opening =
        format!(r#"<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">"#);
    format!("{opening}\n<rect {size} fill=\"#fff\"/>\n{}\n</svg>\n", parts.join("\n"))
}
