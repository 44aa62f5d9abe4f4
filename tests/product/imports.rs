//! Imports run one way, as the table "Folders" in docs/architecture.md says.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use proc_macro2::{Delimiter, TokenStream, TokenTree};

/// What one file says, leaving out what is only for tests and the fuzzer.
#[derive(Default)]
struct Scan {
    /// The first name of each path that starts at the crate's root.
    roots: BTreeSet<String>,
    /// The modules that it declares for tests alone.
    test_modules: BTreeSet<String>,
}

impl Scan {
    /// `depth` is the number of `super`s that lead from `text` to the crate's root.
    fn of(text: &str, depth: usize) -> Self {
        let mut scan = Self::default();
        scan.read(text.parse().unwrap(), depth);
        scan
    }

    fn read(&mut self, stream: TokenStream, depth: usize) {
        let trees = Vec::from_iter(stream);
        let words = Vec::from_iter(trees.iter().map(word));
        let words = Vec::from_iter(words.iter().map(String::as_str));
        let mut at = 0;
        while at < trees.len() {
            let supers = words[at..].chunks(3).take_while(|step| *step == ["super", ":", ":"]).count();
            match (&words[at..], &trees[at]) {
                (["#", "[cfg(test)]" | "[cfg(any(test,fuzzing))]", item @ ..], _) => {
                    let item = &item[..length_of(item)];
                    if let [.., "mod", name, ";"] = item {
                        self.test_modules.insert((*name).to_owned());
                    }
                    at += item.len() + 1;
                }
                (["crate", ":", ":", ..], _) => self.note(&trees[at + 3]),
                _ if supers > 0 && supers == depth => self.note(&trees[at + 3 * supers]),
                (_, TokenTree::Group(group)) => {
                    let is_module = matches!(words[..at], [.., "mod", _]);
                    self.read(group.stream(), depth + usize::from(is_module));
                }
                _ => {}
            }
            at += (3 * supers).max(1);
        }
    }

    /// Takes a name, or a list of paths in braces.
    fn note(&mut self, tree: &TokenTree) {
        let words = match tree {
            TokenTree::Group(list) => Vec::from_iter(list.stream().into_iter().map(|tree| word(&tree))),
            name => vec![word(name)],
        };
        self.roots.extend(words.split(|word| word == ",").filter_map(|path| path.first().cloned()));
    }
}

fn word(tree: &TokenTree) -> String {
    match tree {
        TokenTree::Group(group) if group.delimiter() == Delimiter::Brace => "{}".to_owned(),
        _ => tree.to_string().replace(' ', ""),
    }
}

/// Of the item, field or variant that `words` begin with. A signature may have commas of its own.
fn length_of(words: &[&str]) -> usize {
    let has_signature = |before: &[&str]| before.iter().any(|word| ["fn", "impl", "type"].contains(word));
    let is_last = |at: &usize| ["{}", ";"].contains(&words[*at]) || words[*at] == "," && !has_signature(&words[..*at]);
    (0..words.len()).find(is_last).map_or(words.len(), |last| last + 1)
}

/// Each file in `folder` and below that is not for tests alone, with the roots of its paths.
fn scan_folder(folder: &Path, depth: usize) -> BTreeMap<PathBuf, BTreeSet<String>> {
    let own = folder.join(if depth == 0 { "lib.rs" } else { "mod.rs" });
    let for_tests = fs::read_to_string(&own).map(|text| Scan::of(&text, depth).test_modules).unwrap_or_default();
    let mut files = BTreeMap::new();
    for path in folder.read_dir().unwrap().map(|entry| entry.unwrap().path()) {
        if for_tests.contains(stem(&path)) {
            continue;
        }
        if path.is_dir() {
            files.extend(scan_folder(&path, depth + 1));
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            let scan = Scan::of(&fs::read_to_string(&path).unwrap(), depth + usize::from(path != own));
            files.insert(path, scan.roots);
        }
    }
    files
}

fn stem(path: &(impl AsRef<Path> + ?Sized)) -> &str {
    path.as_ref().file_stem().unwrap().to_str().unwrap()
}

/// The row of each part of `src/`, from the top.
fn rows() -> BTreeMap<&'static str, usize> {
    let (_, section) = include_str!("../../docs/architecture.md").split_once("\n## Folders").unwrap();
    let lines = section.lines().skip(1).take_while(|line| !line.starts_with('#'));
    let cells = lines.filter_map(|line| line.split('|').nth(1));
    let parts = |(row, cell): (usize, &'static str)| cell.split('`').skip(1).step_by(2).map(move |it| (stem(it), row));
    cells.enumerate().flat_map(parts).collect()
}

#[test]
fn every_part_is_in_the_table_and_uses_only_those_above_it() {
    let (source, rows) = (Path::new(env!("CARGO_MANIFEST_DIR")).join("src"), rows());
    let files = scan_folder(&source, 0);
    let files = Vec::from_iter(files.iter().map(|(file, roots)| (file.strip_prefix(&source).unwrap(), roots)));
    let part_of = |file: &Path| stem(file.iter().next().unwrap()).to_owned();
    let parts = BTreeSet::from_iter(files.iter().map(|(file, _)| part_of(file)));
    assert_eq!(Vec::from_iter(&parts), Vec::from_iter(rows.keys()), "`src/`, and the table");

    let mut wrong = Vec::new();
    for (file, roots) in files {
        let own = part_of(file);
        for root in roots.iter().filter(|root| **root != own) {
            match rows.get(root.as_str()) {
                Some(row) if *row < rows[own.as_str()] => {}
                Some(_) => wrong.push(format!("{} uses `{root}`, which is not above `{own}`", file.display())),
                None => wrong.push(format!("{} uses `crate::{root}`; name the folder that has it", file.display())),
            }
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

#[test]
fn the_scan_finds_every_way_to_the_root_and_nothing_else() {
    let text = r#"
        /// [`crate::no`]
        pub(crate) use crate::{a::{X, Y}, b};
        use super::no;
        use super::super::c;
        #[cfg(test)]
        pub mod samples;
        #[cfg(test)]
        fn helper<A, B>() -> Result<A, B> { crate::no() }
        struct S { #[cfg(test)] one: crate::no::T, two: crate::d::T }
        mod inner { use super::super::no; use super::super::super::e; }
        fn f() { println!("crate::no {}", crate::f::NAME); }
    "#;
    let scan = Scan::of(text, 2);
    assert_eq!(Vec::from_iter(scan.roots), ["a", "b", "c", "d", "e", "f"]);
    assert_eq!(Vec::from_iter(scan.test_modules), ["samples"]);
}
