//! `saltern events`.

use std::path::Path;

use anyhow::Result;
use saltern_client::{block_on, control};
use saltern_common::glob;
use serde_json::json;

use crate::output::{NAME, Output, one_line, paint};

pub(super) fn run(dir: &Path, pattern: &str, count: Option<u64>, output: &Output) -> Result<bool> {
    let settings = control::client_settings(dir)?;
    block_on(async {
        let mut events = super::connect_to_bus(dir, &settings).await?;
        let mut printed = 0;
        while count.is_none_or(|count| printed < count) {
            let event = events.next().await?;
            if glob::matches(pattern, &event.tag) {
                let data = event.data.to_json();
                output.line(format!("{}\t{}", paint(NAME, &event.tag), one_line(&data)));
                output.document(&json!({ "tag": event.tag, "data": data }));
                printed += 1;
            }
        }
        Ok(true)
    })
}
