//! Salt's filter `strftime`.

use jiff::Timestamp;
use jiff::fmt::strtime;
use jiff::tz::TimeZone;

use super::arguments::{Arguments, text_or};
use super::object::Object;
use crate::error::{Result, unsupported};

/// The directives that mean the same in Python and in jiff, in the locale that Salt runs in.
const DIRECTIVES: &str = "%AaBbdeFHIjMmpSsTuwYy";
/// Python pads the years before 1000 differently from system to system, and has none after 9999.
const SECONDS: std::ops::Range<i128> = 0..250_000_000_000;

pub(super) fn strftime(input: &Object, arguments: Arguments) -> Result<Object> {
    let [format] = arguments.optional(["format"])?;
    let format = text_or(format, "%Y-%m-%d")?;
    let mut characters = format.chars();
    while characters.any(|character| character == '%') {
        if !characters.next().is_some_and(|directive| DIRECTIVES.contains(directive)) {
            return unsupported("`strftime` with this format");
        }
    }

    // What a text means depends on whether Salt has the library `timelib`.
    let moment = match input {
        Object::None => Some(Timestamp::now()),
        Object::Int(seconds) if SECONDS.contains(seconds) => {
            Timestamp::from_second(*seconds as i64).ok()
        }
        _ => None,
    };
    let Some(moment) = moment else { return input.refuse("`strftime`") };
    match strtime::format(&format, &moment.to_zoned_datetime(TimeZone::system())) {
        Ok(text) => Ok(text.into()),
        Err(_) => unsupported("`strftime` with this format"),
    }
}
