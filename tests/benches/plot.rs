//! Request latency over time, as SVG.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::measure::{Sample, milliseconds};

const COLOURS: [&str; 3] = ["#0072b2", "#d55e00", "#009e73"];
const SECONDS: u32 = 10;

fn x(seconds: f64) -> f64 {
    70.0 + seconds * 60.0
}

/// The axis runs from 0.1 ms to 10 s, by powers of ten.
fn y(milliseconds: f64) -> f64 {
    240.0 - milliseconds.max(0.1).log10() * 50.0
}

fn text(x: f64, y: f64, attributes: &str, words: &str) -> String {
    format!("<text x='{x:.0}' y='{y:.0}' {attributes}>{words}</text>")
}

fn rule((x1, y1): (f64, f64), (x2, y2): (f64, f64)) -> String {
    format!("<path d='M{x1} {y1}L{x2} {y2}' stroke='#ddd'/>")
}

/// Each point is the longest wait of a request that was open in that tenth of a second.
pub(crate) fn latencies(series: &[(String, Vec<Sample>)], change: Duration) -> String {
    let end = x(SECONDS.into());
    let change = x(change.as_secs_f64());
    let mut parts = vec![
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 700 330' \
         font-family='sans-serif' font-size='12'>"
            .into(),
        "<rect width='700' height='330' fill='white'/>".into(),
        rule((change, 30.0), (change, y(0.1))),
        text(change, 22.0, "text-anchor='middle'", "a setting is changed"),
    ];
    for (value, label) in [
        (0.1, "0.1 ms"),
        (1.0, "1 ms"),
        (10.0, "10 ms"),
        (100.0, "100 ms"),
        (1e3, "1 s"),
        (1e4, "10 s"),
    ] {
        parts.push(rule((x(0.0), y(value)), (end, y(value))));
        parts.push(text(62.0, y(value) + 4.0, "text-anchor='end'", label));
    }
    for second in (0..=SECONDS).step_by(2) {
        parts.push(text(x(second.into()), 310.0, "text-anchor='middle'", &format!("{second} s")));
    }

    for (place, ((name, requests), colour)) in series.iter().zip(COLOURS).enumerate() {
        let mut longest = BTreeMap::new();
        for Sample { began, took } in requests {
            for tenth in began.as_millis() / 100..=(*began + *took).as_millis() / 100 {
                let known = longest.entry(tenth).or_insert(*took);
                *known = (*known).max(*took);
            }
        }
        let point = |(tenth, took): (&u128, &Duration)| {
            format!("{:.0},{:.0} ", x(*tenth as f64 / 10.0), y(milliseconds(*took)))
        };
        let points: String = longest.range(..=u128::from(SECONDS) * 10).map(point).collect();
        parts.push(format!(
            "<polyline points='{points}' fill='none' stroke='{colour}' stroke-width='2'/>"
        ));
        parts.push(text(
            400.0 + 90.0 * place as f64,
            22.0,
            &format!("fill='{colour}' font-weight='bold'"),
            name,
        ));
    }
    parts.join("\n") + "\n</svg>\n"
}
