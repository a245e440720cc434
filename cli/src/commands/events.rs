use std::path::Path;

use anyhow::Result;
use saltern_common::glob;
use serde_json::json;

use crate::client::{block_on, control};
use crate::output::{NAME, Output, brief, paint};

pub(super) fn run(dir: &Path, pattern: &str, count: Option<u64>, output: &Output) -> Result<bool> {
    let site = control::site(dir)?;
    block_on(async {
        let mut events = super::listen(dir, &site).await?;
        let mut printed = 0;
        while count.is_none_or(|count| printed < count) {
            let event = events.next().await?;
            if glob::matches(pattern, &event.tag) {
                let data = event.data.to_json();
                output.line(format!("{}\t{}", paint(NAME, &event.tag), brief(&data)));
                output.document(&json!({ "tag": event.tag, "data": data }));
                printed += 1;
            }
        }
        Ok(true)
    })
}
