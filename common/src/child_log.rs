//! A child process logs to its standard error, in lines of a level, a space and the message.

use log::Level;

/// In bytes. The rest of a line is dropped.
pub const MAX_LINE: usize = 8192;

#[derive(Default)]
pub struct ChildLog {
    is_in_long_line: bool,
}

impl ChildLog {
    /// `piece` ends at a newline, or after [`MAX_LINE`] bytes. A line that names no level gets `otherwise`.
    pub fn read(&mut self, piece: &[u8], otherwise: Level) -> Option<(Level, String)> {
        if std::mem::replace(&mut self.is_in_long_line, !piece.ends_with(b"\n")) {
            return None;
        }
        let line = String::from_utf8_lossy(piece);
        let labelled =
            line.split_once(' ').and_then(|(level, rest)| Some((level.parse().ok()?, rest)));
        let (level, message) = labelled.unwrap_or((otherwise, &line));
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
