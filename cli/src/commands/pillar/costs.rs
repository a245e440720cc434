//! Adds up what the pieces of pillars have cost in Python.

use std::time::Duration;

use indexmap::IndexMap;
use saltern_render::{Piece, PieceKind};
use saltern_worker::PieceCost;
use serde::Serialize;

/// The pieces in the order of their first run. The runs of one place count as one piece.
#[derive(Default)]
pub(super) struct Costs(IndexMap<(String, String), Total>);

#[derive(Serialize)]
struct Total {
    kind: &'static str,
    name: String,
    file: Option<String>,
    line: Option<usize>,
    reason: String,
    runs: u32,
    seconds: f64,
    #[serde(skip)]
    label: String,
}

impl Costs {
    pub(super) fn add(&mut self, pieces: &[PieceCost]) {
        for PieceCost { piece, time } in pieces {
            let key = (piece.name.clone(), piece.reason.to_string());
            let total = self.0.entry(key).or_insert_with(|| Total::of(piece));
            total.runs += 1;
            total.seconds += time.as_secs_f64();
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn sort_by_cost(&mut self) {
        self.0.sort_by(|_, one, _, other| other.seconds.total_cmp(&one.seconds));
    }

    pub(super) fn lines(&self) -> impl Iterator<Item = String> {
        self.0.values().map(|Total { runs, seconds, label, .. }| {
            let each = Duration::from_secs_f64(*seconds) / *runs;
            let milliseconds = each.as_secs_f64() * 1000.0;
            format!("{runs:>6} × {milliseconds:>7.1} ms  {label}")
        })
    }
}

impl Serialize for Costs {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0.values())
    }
}

impl Total {
    fn of(piece: &Piece) -> Self {
        let Piece { kind, name, reason } = piece;
        let place = match (&reason.file, reason.line) {
            (Some(file), Some(line)) => format!("{file}:{line}"),
            (file, _) => file.clone().unwrap_or_default(),
        };
        let label = match kind {
            PieceKind::Call => format!("salt['{name}'] at {place}"),
            PieceKind::Filter => format!("the filter {name} at {place}"),
            PieceKind::File => format!("the file {name}, because {reason}"),
            PieceKind::ExtPillar => format!("the external pillar {name}"),
        };
        Self {
            kind: kind.name(),
            name: name.clone(),
            file: reason.file.clone(),
            line: reason.line,
            reason: reason.cause.clone(),
            runs: 0,
            seconds: 0.0,
            label,
        }
    }
}
