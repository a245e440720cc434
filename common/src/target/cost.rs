//! A few lines of regexes can compile to gigabytes, so a minion's target is weighed first.

use super::compound::Term;
use super::{Error, ParseOptions};
use crate::regex::compiled_size;

const MAX_BYTES: usize = 128 << 20;
/// A longer pattern could not pass, and would take long even to weigh.
const MAX_PATTERN: usize = 256 << 10;

/// Refuses a minion's target if its regexes together would take too much memory.
pub(super) fn check<'a>(
    terms: impl IntoIterator<Item = Term<'a>>,
    options: ParseOptions<'_>,
) -> Result<(), Error> {
    if !options.exact_pillar {
        return Ok(());
    }

    let mut left = MAX_BYTES;
    let mut spend = |pattern: &str| -> Result<(), Error> {
        let size = if pattern.len() > MAX_PATTERN { usize::MAX } else { compiled_size(pattern) };
        left = left.checked_sub(size).ok_or_else(|| {
            Error::Syntax("its regular expressions are too large for a minion's target".into())
        })?;
        Ok(())
    };

    for Term { kind, delimiter, pattern } in terms {
        match kind {
            "pcre" => spend(pattern)?,
            "grain_pcre" => {
                // The regex may begin at the start, or after any delimiter.
                spend(&pattern.to_lowercase())?;
                for (at, mark) in pattern.match_indices(delimiter).chain(pattern.match_indices(":"))
                {
                    spend(&pattern[at + mark.len()..].to_lowercase())?;
                }
            }
            _ => {}
        }
    }
    Ok(())
}
