//! A few lines of regexes can compile to gigabytes, so a minion's target is weighed first.

use super::{Error, ParseOptions};
use crate::regex::compiled_size;

const MAX_BYTES: usize = 128 << 20;
/// Weighing a longer pattern would itself take long, and it could not pass.
const MAX_PATTERN: usize = 256 << 10;

/// Each of `words` is a kind of target, its delimiter, and its pattern.
pub(super) fn check<'a>(
    words: impl IntoIterator<Item = (&'a str, &'a str, &'a str)>,
    options: ParseOptions<'_>,
) -> Result<(), Error> {
    if !options.exact_pillar {
        return Ok(());
    }
    let mut left = MAX_BYTES;
    let mut spend = |pattern: &str| {
        let size = if pattern.len() > MAX_PATTERN { usize::MAX } else { compiled_size(pattern) };
        left = left.checked_sub(size).ok_or_else(|| {
            Error::Syntax("its regular expressions are too large for a minion's target".into())
        })?;
        Ok(())
    };
    words.into_iter().try_for_each(|word| match word {
        ("pcre", _, pattern) => spend(pattern),
        // The regex may begin after any delimiter.
        ("grain_pcre", delimiter, pattern) => {
            let ends = [delimiter, ":"].into_iter().flat_map(|mark| pattern.match_indices(mark));
            let mut starts = [0].into_iter().chain(ends.map(|(at, mark)| at + mark.len()));
            starts.try_for_each(|start| spend(&pattern[start..].to_lowercase()))
        }
        _ => Ok(()),
    })
}
