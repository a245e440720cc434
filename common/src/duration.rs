//! Lengths of time as people write them.

use std::time::Duration;

use jiff::{Span, SpanRelativeTo};

const YEAR: Duration = Duration::from_secs(366 * 86400);

/// Reads a time such as `90`, `90s`, `10m`, `1h30m` or `2d`, of up to a year.
pub fn parse(text: &str) -> Result<Duration, String> {
    let text = text.trim();
    let parsed = match text.parse::<f64>() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => parse_with_units(text),
    };
    parsed
        .filter(|duration| *duration <= YEAR)
        .ok_or_else(|| "must be a time of up to a year, such as 30s, 10m or 2h".into())
}

fn parse_with_units(text: &str) -> Option<Duration> {
    let span: Span = text.parse().ok()?;
    let signed = span.to_duration(SpanRelativeTo::days_are_24_hours()).ok()?;
    signed.try_into().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn units_are_optional_and_nonsense_is_refused() {
        assert_eq!(
            ["90", "1.5", "1h30m", "2d"].map(|text| parse(text).unwrap().as_millis()),
            [90_000, 1500, 5_400_000, 172_800_000]
        );
        assert!(
            ["", "-1", "-5m", "NaN", "1e99", "soon", "9999d"]
                .iter()
                .all(|text| parse(text).is_err())
        );
    }
}
