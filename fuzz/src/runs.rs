//! A state's file. An input is its pages without their checksums, which no mutation would find. The last is the label.

use std::fs;

use anabranch::fuzzing::{join, parts, read_state, write_state};
use xxhash_rust::xxh3::xxh3_64;

fn checksum(page: &[u8]) -> [u8; 8] {
    xxh3_64(page).to_le_bytes()
}

pub fn check(input: &[u8]) {
    let seal = |page: &[u8]| [page, &checksum(page)].concat();
    let mut pages: Vec<_> = parts(input).into_iter().map(seal).collect();
    let label_at: u64 = pages.iter().rev().skip(1).map(|page| page.len() as u64).sum();
    pages.push(seal(&label_at.to_le_bytes()));
    let dir = tempfile::tempdir().expect("a temporary folder");
    fs::create_dir(dir.path().join("runs")).expect("a temporary folder");
    for (name, content) in [("format-version", b"1".into()), ("runs/0", pages.concat())] {
        fs::write(dir.path().join(name), content).expect("a temporary file");
    }
    read_state(dir.path());
}

pub fn seeds() -> Vec<Vec<u8>> {
    let run_of = |value_bytes| {
        let dir = tempfile::tempdir().expect("a temporary folder");
        write_state(dir.path(), value_bytes);
        let file = fs::read(dir.path().join("runs/0")).expect("the first run");
        let (mut pages, mut rest) = (Vec::new(), &file[..]);
        while let Some(end) = (1..rest.len()).find(|end| rest[*end..].starts_with(&checksum(&rest[..*end]))) {
            pages.push(&rest[..end]);
            rest = &rest[end + size_of::<u64>()..];
        }
        join(&pages[..pages.len() - 1])
    };
    vec![run_of(1), run_of(700)]
}
