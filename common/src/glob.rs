//! Python's `fnmatch`: `*` crosses slashes, nothing escapes, and an open `[` is a plain character.

pub fn has_wildcards(pattern: &str) -> bool {
    pattern.contains(['*', '?', '['])
}

pub fn matches(mut pattern: &str, mut text: &str) -> bool {
    // Only the latest `*` ever needs to take more, so the cost is at most pattern × text.
    let mut latest_star = None;
    loop {
        if let Some(rest) = pattern.strip_prefix('*') {
            pattern = rest;
            latest_star = Some((pattern, text));
            continue;
        }
        let Some((character, text_left)) = split_first(text) else { return pattern.is_empty() };
        if let Some(pattern_left) = match_one(pattern, character) {
            pattern = pattern_left;
            text = text_left;
            continue;
        }

        // After a mismatch, the latest `*` takes one more character and matching starts again.
        let Some((after_star, text_after_star)) = latest_star else { return false };
        pattern = after_star;
        text = split_first(text_after_star).map_or("", |(_, rest)| rest);
        latest_star = Some((pattern, text));
    }
}

/// Returns the rest of `pattern` if its first element accepts `character`.
fn match_one(pattern: &str, character: char) -> Option<&str> {
    let (first, rest) = split_first(pattern)?;
    if first == '['
        && let Some((accepted, after)) = match_class(rest, character)
    {
        return accepted.then_some(after);
    }
    (first == '?' || first == character).then_some(rest)
}

/// Reads the class that `body` begins, just after its `[`. Returns whether the class accepts
/// `character` and the rest of the pattern, or `None` if no `]` closes it.
fn match_class(body: &str, character: char) -> Option<(bool, &str)> {
    let (negated, body) = body.strip_prefix('!').map_or((false, body), |rest| (true, rest));
    let (end, _) = body.char_indices().skip(1).find(|(_, c)| *c == ']')?;
    let mut members = &body[..end];
    let mut found = false;
    while let Some((low, rest)) = split_first(members) {
        let (high, rest) = rest.strip_prefix('-').and_then(split_first).unwrap_or((low, rest));
        found |= (low..=high).contains(&character);
        members = rest;
    }
    Some((found != negated, &body[end + 1..]))
}

fn split_first(text: &str) -> Option<(char, &str)> {
    let mut characters = text.chars();
    Some((characters.next()?, characters.as_str()))
}

#[cfg(test)]
mod tests {
    use super::matches;

    #[test]
    fn follows_fnmatch() {
        let hits = [
            ("*", ""),
            ("a*c*", "a/b/cd"),
            ("w?b[1-3]", "wéb2"),
            ("[!a]", "b"),
            ("[]]", "]"),
            ("a[", "a["),
            ("[a-]", "-"),
        ];
        let misses =
            [("a*", "ba"), ("[!a]", "a"), ("?", ""), ("[3-1]", "2"), ("A", "a"), ("\\*", "*")];
        assert_eq!(hits.map(|(pattern, text)| matches(pattern, text)), [true; 7]);
        assert_eq!(misses.map(|(pattern, text)| matches(pattern, text)), [false; 6]);
    }
}
