//! Rules for the Rust source that rustfmt and clippy cannot check.

mod circles;
mod layers;
mod style;

use std::path::{Path, PathBuf};

/// Cargo runs a test in the folder of its package.
const ROOT: &str = "..";

struct SourceFile {
    /// The path from the root of the repository.
    path: PathBuf,
    text: String,
    syntax: syn::File,
}

/// Every Rust file below `dir`, which is relative to the root of the repository.
fn source_files(dir: &str) -> Vec<SourceFile> {
    let entries = walkdir::WalkDir::new(Path::new(ROOT).join(dir))
        .sort_by_file_name()
        .into_iter()
        .filter_entry(|entry| entry.file_name() != "target" && entry.file_name() != ".git");
    let mut files = Vec::new();
    for entry in entries {
        let path = entry.expect("the tree can be listed").into_path();
        if path.extension().is_some_and(|extension| extension == "rs") {
            let text = std::fs::read_to_string(&path).expect("source is text");
            let syntax = syn::parse_file(&text)
                .unwrap_or_else(|error| panic!("{}: {error}", path.display()));
            let path = path.strip_prefix(ROOT).expect("the walk began at the root").into();
            files.push(SourceFile { path, text, syntax });
        }
    }
    assert!(!files.is_empty(), "no source in {dir:?}");
    files
}
