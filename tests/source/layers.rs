//! The modules of the master import each other in one direction only.
//!
//! `master/src/lib.rs` lists them in groups, from the top down. A module may import only those of
//! the groups below its own, so there can be no circle.

use std::collections::{BTreeMap, BTreeSet};

use proc_macro2::{Delimiter, TokenStream, TokenTree};

use crate::source_files;

const MASTER: &str = "master/src";

/// Returns the place of each module's group, where the top is 0.
fn layers(lib: &str) -> BTreeMap<&str, usize> {
    let mut layers = BTreeMap::new();
    for (layer, group) in lib.split("\n\n").enumerate() {
        for line in group.lines() {
            if let Some(rest) = line.trim_start_matches("pub ").strip_prefix("mod ") {
                layers.insert(rest.trim_end_matches(';'), layer);
            }
        }
    }
    layers
}

/// Collects the names that paths take from the root of the crate. `depth` counts the modules
/// between these tokens and that root, so as many `super`s lead there too.
fn collect_imports(tokens: TokenStream, depth: usize, imports: &mut BTreeSet<String>) {
    let tokens: Vec<_> = tokens.into_iter().collect();
    let is_word = |index: usize, word: &str| match tokens.get(index) {
        Some(TokenTree::Ident(ident)) => ident == word,
        _ => false,
    };
    for (index, token) in tokens.iter().enumerate() {
        if let TokenTree::Group(group) = token {
            let is_inline_module = index >= 2 && is_word(index - 2, "mod");
            let depth = if is_inline_module { depth + 1 } else { depth };
            collect_imports(group.stream(), depth, imports);
        }
        // Each segment of a path is three tokens, with its two colons.
        let segments_to_root = if is_word(index, "crate") {
            1
        } else if (0..depth).all(|segment| is_word(index + 3 * segment, "super")) {
            depth
        } else {
            continue;
        };
        if let Some(next) = tokens.get(index + 3 * segments_to_root) {
            imports.extend(first_segments(next));
        }
    }
}

/// Returns `a` for `a`, and `a` and `c` for `{a::b, c}`.
fn first_segments(token: &TokenTree) -> Vec<String> {
    match token {
        TokenTree::Group(group) if group.delimiter() == Delimiter::Brace => {
            let tokens: Vec<_> = group.stream().into_iter().collect();
            let paths = tokens.split(|token| token.to_string() == ",");
            paths.filter_map(|path| Some(path.first()?.to_string())).collect()
        }
        other => vec![other.to_string()],
    }
}

fn imports(text: &str, depth: usize) -> BTreeSet<String> {
    let mut imports = BTreeSet::new();
    collect_imports(text.parse().expect("the source is Rust"), depth, &mut imports);
    imports
}

#[test]
fn each_module_of_the_master_imports_only_those_below_it() {
    let files = source_files(MASTER);
    let lib = files.iter().find(|file| file.path.ends_with("src/lib.rs")).unwrap();
    let layers = layers(&lib.text);

    let mut report = String::new();
    let mut checked = 0;
    for file in files.iter().filter(|file| file.path != lib.path) {
        let path = file.path.strip_prefix(MASTER).unwrap().with_extension("");
        let names: Vec<_> = path.iter().filter(|name| *name != "mod").collect();
        let module = names[0].to_str().unwrap();
        for import in imports(&file.text, names.len()) {
            // A name that is no module is a re-export, which could hide any import.
            let is_below = layers.get(import.as_str()).is_some_and(|layer| *layer > layers[module]);
            if import != module && !is_below {
                report += &format!("{} imports `{import}`\n", file.path.display());
            }
            checked += 1;
        }
    }
    assert!(report.is_empty(), "these imports do not lead down in {MASTER}/lib.rs:\n{report}");
    assert!(checked > layers.len(), "only {checked} imports were found");
}

#[test]
fn every_way_to_name_another_module_is_seen() {
    let text = "
        use crate::a::Type;
        use crate::{b, c::{Inner, Other}};
        use super::own_sibling;
        use super::super::d;
        pub(crate) fn call() { log!(crate::e::value()); }
        mod tests { use super::super::own_sibling; use super::super::super::f; }
    ";
    assert_eq!(Vec::from_iter(imports(text, 2)), ["a", "b", "c", "d", "e", "f"]);
}
