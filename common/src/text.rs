//! Other people's text, on its way in from a file or out to a terminal.

use std::borrow::Cow;

use crate::python;

/// Escapes whatever could start a new log line, drive a terminal or reorder what is shown.
pub fn printable(text: &str) -> Cow<'_, str> {
    if text.chars().all(python::is_printable) {
        return text.into();
    }
    let escape = |c: char| {
        if python::is_printable(c) { c.to_string() } else { c.escape_default().to_string() }
    };
    text.chars().map(escape).collect()
}

/// Quotes text as one word for a shell, for a command that an operator may copy.
pub fn shell_word(text: &str) -> Cow<'_, str> {
    let is_plain = |c: char| c.is_alphanumeric() || "_-.:@".contains(c);
    if text.starts_with(char::is_alphanumeric) && text.chars().all(is_plain) {
        return text.into();
    }
    format!("'{}'", text.replace('\'', r"'\''")).into()
}

/// Cuts text to `most` characters, and marks the cut.
pub fn shortened(text: &str, most: usize) -> String {
    match text.char_indices().nth(most) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.into(),
    }
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("the file is {found}; save it as UTF-8")]
pub struct NotUtf8 {
    pub line: usize,
    found: &'static str,
}

/// Reads a file as editors save it: a byte order mark is dropped, and every line ends in `\n`.
pub fn decode_file(bytes: &[u8]) -> Result<String, NotUtf8> {
    let has_utf16_mark = bytes.starts_with(b"\xff\xfe") || bytes.starts_with(b"\xfe\xff");
    let has_leading_zero = bytes.iter().take(2).any(|byte| *byte == 0);
    if has_utf16_mark || has_leading_zero {
        return Err(NotUtf8 { line: 1, found: "UTF-16 or binary" });
    }
    let text = str::from_utf8(bytes).map_err(|error| NotUtf8 {
        line: 1 + bytes[..error.valid_up_to()].iter().filter(|byte| **byte == b'\n').count(),
        found: "in another encoding, perhaps Latin-1",
    })?;
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_are_shown_not_obeyed() {
        assert_eq!(printable("é\n\x1b[2J\u{202e}"), "é\\n\\u{1b}[2J\\u{202e}");
    }

    #[test]
    fn files_read_the_same_however_they_were_saved() {
        assert_eq!(decode_file(b"\xef\xbb\xbfa\r\nb\rc\n").unwrap(), "a\nb\nc\n");
        assert_eq!(decode_file(b"a\ncaf\xe9").unwrap_err().line, 2);
        assert!(decode_file(b"\xff\xfea\0").unwrap_err().to_string().contains("UTF-16"));
    }
}
