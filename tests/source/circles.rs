//! No two modules with the same parent import each other, directly or through a third.
//!
//! A module may use what its parent declares, because a type's methods are often spread over the
//! files of one folder. Neither tests nor a `pub use` that only offers another path count.

use std::collections::{BTreeMap, BTreeSet};

use syn::visit::{self, Visit};
use syn::{ItemMod, ItemUse, UseTree, Visibility};

use crate::source_files;

const CRATES: &str = "cli client cluster common config host master protocol render store worker";

/// The names that lead from the root of a crate to a module or an item.
type Path = Vec<String>;

#[derive(Default)]
struct Imports {
    /// The module that is being read.
    module: Path,
    modules: BTreeSet<Path>,
    /// What each name that a `use` brings into a module stands for.
    aliases: BTreeMap<Path, Path>,
    /// Each module, with a path that it names.
    uses: Vec<(Path, Path)>,
}

impl Imports {
    fn read(&mut self, module: Path, file: &syn::File) {
        self.module = module;
        self.visit_file(file);
    }

    fn absolute(&self, written: &[String]) -> Path {
        let mut path = self.module.clone();
        for name in written {
            match name.as_str() {
                "crate" => path.clear(),
                "super" => _ = path.pop(),
                "self" => {}
                _ => path.push(name.clone()),
            }
        }
        path
    }

    /// Returns the module that declares what `path` names.
    fn home(&self, path: &[String]) -> Path {
        let is_module = |end: &usize| self.modules.contains(&path[..*end]);
        let depth = (1..=path.len()).take_while(is_module).count();
        let name = path.get(..=depth).unwrap_or_default();
        match self.aliases.get(name) {
            Some(target) if !target.starts_with(name) => {
                self.home(&[target, &path[depth + 1..]].concat())
            }
            _ => path[..depth].into(),
        }
    }

    /// Returns each import between two modules of one parent that leads back to where it began.
    fn circles(&self) -> Vec<String> {
        let mut edges = BTreeSet::new();
        for (module, path) in &self.uses {
            let home = self.home(path);
            if let Some(fork) = module.iter().zip(&home).position(|(ours, theirs)| ours != theirs) {
                edges.insert((module[..=fork].join("::"), home[..=fork].join("::")));
            }
        }
        let is_in_circle = |(from, to): &&(String, String)| leads_to(&edges, to, from);
        edges.iter().filter(is_in_circle).map(|(from, to)| format!("{from} -> {to}")).collect()
    }
}

fn leads_to(edges: &BTreeSet<(String, String)>, start: &String, end: &String) -> bool {
    let mut seen = BTreeSet::from([start]);
    let mut waiting = vec![start];
    while let Some(module) = waiting.pop() {
        let next = edges.iter().filter(|(from, _)| from == module).map(|(_, to)| to);
        waiting.extend(next.filter(|to| seen.insert(to)));
    }
    seen.contains(end)
}

/// Returns each name that a `use` brings in, with its path as written.
fn flatten(tree: &UseTree, before: &[String]) -> Vec<(String, Path)> {
    let with = |name: &syn::Ident| [before, &[name.to_string()]].concat();
    match tree {
        UseTree::Path(path) => flatten(&path.tree, &with(&path.ident)),
        UseTree::Name(name) => vec![(name.ident.to_string(), with(&name.ident))],
        UseTree::Rename(rename) => vec![(rename.rename.to_string(), with(&rename.ident))],
        UseTree::Glob(_) => vec![("*".into(), before.into())],
        UseTree::Group(group) => group.items.iter().flat_map(|it| flatten(it, before)).collect(),
    }
}

impl Visit<'_> for Imports {
    fn visit_item_mod(&mut self, item: &ItemMod) {
        if item.content.is_none() {
            self.modules.insert(self.absolute(&[item.ident.to_string()]));
        }
    }

    fn visit_item_use(&mut self, item: &ItemUse) {
        for (name, written) in flatten(&item.tree, &[]) {
            let path = self.absolute(&written);
            self.aliases.insert(self.absolute(&[name]), path.clone());
            if !matches!(item.vis, Visibility::Public(_)) {
                self.uses.push((self.module.clone(), path));
            }
        }
    }

    fn visit_path(&mut self, path: &syn::Path) {
        let written = Vec::from_iter(path.segments.iter().map(|it| it.ident.to_string()));
        self.uses.push((self.module.clone(), self.absolute(&written)));
        visit::visit_path(self, path);
    }
}

#[test]
fn no_modules_import_each_other_in_a_circle() {
    let mut report = String::new();
    for name in CRATES.split(' ') {
        let dir = format!("{name}/src");
        let mut imports = Imports::default();
        for file in source_files(&dir).iter().filter(|file| !file.path.ends_with("tests.rs")) {
            let path = file.path.strip_prefix(&dir).unwrap().with_extension("");
            let names = path.iter().filter(|name| *name != "mod" && *name != "lib");
            imports.read(names.map(|name| name.to_str().unwrap().into()).collect(), &file.syntax);
        }
        for import in imports.circles() {
            report += &format!("{name}: {import}\n");
        }
    }
    assert!(report.is_empty(), "these imports are in circles:\n{report}");
}

#[test]
fn a_circle_is_found_through_re_exports_and_inner_modules() {
    let mut imports = Imports::default();
    for (module, text) in [
        ("", "mod a; mod b; mod c; mod d; pub use c::C;"),
        ("a", "mod inner; struct A;"),
        ("a inner", "use super::{A, super::b::B};"),
        ("b", "fn make() { crate::C::new(); } pub use crate::d::D;"),
        ("c", "use crate::a; mod tests { use crate::d::D; }"),
        ("d", "use crate::b::B;"),
    ] {
        let module = module.split_whitespace().map(Into::into).collect();
        imports.read(module, &syn::parse_file(text).unwrap());
    }
    assert_eq!(imports.circles(), ["a -> b", "b -> c", "c -> a"]);
}
