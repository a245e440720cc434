//! A child process logs to its standard error, in lines of a level, a space and the message.

use log::Level;

/// The most bytes of one line that are kept. The rest of the line is dropped.
pub const MAX_LINE: usize = 8192;

/// Turns a child's standard error into log records.
#[derive(Default)]
pub struct ChildLog {
    is_in_long_line: bool,
}

impl ChildLog {
    /// Returns the record in `piece`, which ends at a newline or after [`MAX_LINE`] bytes. A line
    /// that names no level gets `default_level`, and the rest of an overlong line gives `None`.
    pub fn read(&mut self, piece: &[u8], default_level: Level) -> Option<(Level, String)> {
        let is_continuation = self.is_in_long_line;
        self.is_in_long_line = !piece.ends_with(b"\n");
        if is_continuation {
            return None;
        }

        let line = String::from_utf8_lossy(piece);
        let labelled =
            line.split_once(' ').and_then(|(level, rest)| Some((level.parse().ok()?, rest)));
        let (level, message) = labelled.unwrap_or((default_level, &line));
        Some((level, message.trim_end().into()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_rest_of_a_long_line_does_not_pass_for_a_line() {
        let mut log = ChildLog::default();
        let pieces = ["WARN a long", "ERROR line", " indeed\n", "a panic\n"];
        assert_eq!(
            pieces.map(|piece| log.read(piece.as_bytes(), Level::Info)),
            [
                Some((Level::Warn, "a long".into())),
                None,
                None,
                Some((Level::Info, "a panic".into()))
            ]
        );
    }
}
