//! A state's SSTable. An input is its pages without their checksums, which no mutation would find. The footer is last.

use std::fs;
use std::path::Path;

use xxhash_rust::xxh3::xxh3_64;

use super::{join, parts};
use anabranch_engine::state::{State, Store};
use anabranch_types::{Name, Offset, TopicId};

fn checksum(page: &[u8]) -> [u8; 8] {
    xxh3_64(page).to_le_bytes()
}

pub fn check(input: &[u8]) {
    let seal = |page: &[u8]| [page, &checksum(page)].concat();
    let mut pages: Vec<_> = parts(input).into_iter().map(seal).collect();
    let footer_at: u64 = pages.iter().rev().skip(1).map(|page| page.len() as u64).sum();
    pages.push(seal(&footer_at.to_le_bytes()));
    let dir = tempfile::tempdir().expect("a temporary folder");
    fs::create_dir(dir.path().join("runs")).expect("a temporary folder");
    for (name, content) in [("format-version", b"1".into()), ("runs/0", pages.concat())] {
        fs::write(dir.path().join(name), content).expect("a temporary file");
    }
    read_state(dir.path());
}

pub fn seeds() -> Vec<Vec<u8>> {
    let sstable_of = |value_bytes| {
        let dir = tempfile::tempdir().expect("a temporary folder");
        write_state(dir.path(), value_bytes);
        let file = fs::read(dir.path().join("runs/0")).expect("the first SSTable");
        let (mut pages, mut rest) = (Vec::new(), &file[..]);
        while let Some(end) = (1..rest.len()).find(|end| rest[*end..].starts_with(&checksum(&rest[..*end]))) {
            pages.push(&rest[..end]);
            rest = &rest[end + size_of::<u64>()..];
        }
        join(&pages[..pages.len() - 1])
    };
    vec![sstable_of(1), sstable_of(700)]
}

fn open_state(dir: &Path) -> State {
    let store = Store::open(dir, 1 << 20).expect("damage never keeps a store from opening");
    State::open(&store, (Name::new("a"), Name::new("b"), 0), TopicId::default()).expect("nor a state")
}

/// Writes one SSTable into a new store in `dir`.
fn write_state(dir: &Path, value_bytes: usize) {
    let mut state = open_state(dir);
    (0..4).for_each(|key| state.restore(&[b'k', key], Some(&vec![key; value_bytes])));
    state.advance_to(Offset(4)).and_then(|()| state.write()).expect("the folder can be written");
}

/// Lists and reads whatever the store in `dir` has of that state.
fn read_state(dir: &Path) {
    let mut state = open_state(dir);
    for key in state.keys(b"", b"\xff", 1000).unwrap_or_default() {
        drop(state.find(&key, |_| Some(())));
    }
}
