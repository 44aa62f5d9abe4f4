use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use super::*;
use anabranch_types::{Name, Offset, TopicId};

const CHANGELOG: TopicId = TopicId([1; 16]);

struct Number(u64);

impl Stored for Number {
    fn encode(&self, out: &mut Vec<u8>) {
        out.extend(self.0.to_be_bytes());
    }

    fn size_bytes(&self) -> usize {
        8
    }
}

fn decode(bytes: &[u8]) -> Option<Number> {
    Some(Number(u64::from_be_bytes(bytes.try_into().ok()?)))
}

fn id(step: &str) -> StateId {
    (Name::new("shop"), Name::new(step), 0)
}

fn open(store: &Store, step: &str) -> State {
    State::open(store, id(step), CHANGELOG).unwrap()
}

fn get(state: &mut State, key: &[u8]) -> Option<u64> {
    let slot = state.find(key, decode).unwrap();
    state.get::<Number>(slot).map(|number| number.0)
}

fn put(state: &mut State, key: &[u8], value: u64) {
    let slot = state.find(key, decode).unwrap();
    state.put(slot, Number(value));
}

fn commit(state: &mut State, end: i64) -> Result<(), StateError> {
    state.seal(state.encode_open());
    state.commit(Offset(end))?;
    state.write()
}

#[test]
fn deleting_absent_keys_leaves_nothing_behind() {
    let mut state = open(&Store::in_memory(), "step");
    put(&mut state, b"written", 1);
    commit(&mut state, 1).unwrap();
    put(&mut state, b"unwritten", 2);
    state.seal(state.encode_open());
    state.commit(Offset(2)).unwrap();
    for key in 0..50_000_u32 {
        let slot = state.find(&key.to_be_bytes(), decode).unwrap();
        assert!(state.take::<Number>(slot).is_none());
        if key % 100 == 0 {
            state.seal(state.encode_open());
        }
    }
    assert!(state.used_bytes() < 100 << 10, "{}", state.used_bytes());
    assert_eq!(state.keys(b"", b"z", 10).unwrap(), [Blob::from("unwritten"), Blob::from("written")]);
}

#[test]
fn a_cache_that_is_cut_back_still_finds_every_key() {
    let mut state = open(&Store::in_memory(), "step");
    (0..60_000_u64).for_each(|key| put(&mut state, &key.to_be_bytes(), key));
    commit(&mut state, 1).unwrap();
    state.set_memory_bytes(state.used_bytes() / 10);
    assert!((0..60_000_u64).rev().all(|key| get(&mut state, &key.to_be_bytes()) == Some(key)));
}

/// Drives a state at random beside plain maps, with a changelog to restore from after each crash.
fn follows_the_model(store: &Store, seed: u64) {
    let mut random = fastrand::Rng::with_seed(seed);
    let step = format!("step-{seed}");
    let mut state = open(store, &step);
    let (mut current, mut at_seal, mut committed) = (BTreeMap::<Vec<u8>, u64>::new(), BTreeMap::new(), BTreeMap::new());
    let (mut changelog, mut in_flight) = (Vec::<(Blob, Option<Blob>)>::new(), None);
    for turn in 0..1500 {
        let key = vec![random.u8(0..40); random.usize(1..3) * 13];
        match random.u8(0..100) {
            0..10 => {
                let value = random.bool().then_some(turn);
                state.overwrite(&key, value.map(Number));
                current.remove(&key);
                current.extend(value.map(|value| (key, value)));
            }
            10..35 => {
                put(&mut state, &key, turn);
                current.insert(key, turn);
            }
            35..55 => {
                let slot = state.find(&key, decode).unwrap();
                assert_eq!(state.take::<Number>(slot).map(|number| number.0), current.remove(&key), "seed {seed}");
            }
            55..58 => {
                let open_epoch = state.take_open_epoch();
                assert_eq!(get(&mut state, &key), at_seal.get(&key).copied(), "seed {seed}");
                put(&mut state, &key, 0);
                state.replace_open_epoch(open_epoch);
            }
            58..65 => assert_eq!(get(&mut state, &key), current.get(&key).copied(), "seed {seed}"),
            65..80 => {
                let (to, limit) = (vec![key[0] + random.u8(1..30)], random.usize(1..8));
                let found: Vec<_> = state.keys(&key, &to, limit).unwrap().iter().map(|key| key.to_vec()).collect();
                let expected: Vec<_> = current.range(key..to).take(limit).map(|(key, _)| key.clone()).collect();
                assert_eq!(found, expected, "seed {seed}");
            }
            80..94 => match in_flight.take() {
                Some(changes) => {
                    changelog.extend(changes);
                    state.commit(Offset(changelog.len() as i64)).unwrap();
                    committed = at_seal.clone();
                }
                None => {
                    let changes = state.encode_open();
                    state.seal(changes.clone());
                    (in_flight, at_seal) = (Some(changes), current.clone());
                }
            },
            94..96 => state.set_memory_bytes([0, 2000, 1 << 20][random.usize(0..3)]),
            96..98 => {
                state.discard_open();
                current = at_seal.clone();
            }
            _ => {
                state = open(store, &step);
                for (key, value) in &changelog[state.offset().unwrap_or_default().0 as usize..] {
                    state.restore(key, value.as_deref());
                }
                state.advance_to(Offset(changelog.len() as i64)).unwrap();
                (current, at_seal, in_flight) = (committed.clone(), committed.clone(), None);
            }
        }
    }
}

#[test]
fn the_stores_on_disk_and_in_memory_follow_a_plain_map() {
    let dir = tempfile::tempdir().unwrap();
    for store in [Store::in_memory(), Store::open(dir.path(), 8 << 20).unwrap()] {
        (0..8).for_each(|seed| follows_the_model(&store, seed));
    }
}

#[test]
fn only_committed_changes_survive_a_restart() {
    let dir = tempfile::tempdir().unwrap();
    let mut state = open(&Store::open(dir.path(), 8 << 20).unwrap(), "totals");
    put(&mut state, b"committed", 1);
    commit(&mut state, 7).unwrap();
    put(&mut state, b"sealed", 2);
    state.seal(state.encode_open());
    put(&mut state, b"open", 3);
    state.write().unwrap();
    drop(state);

    let store = Store::open(dir.path(), 8 << 20).unwrap();
    assert_eq!(store.stored_states(), [id("totals")]);
    let mut state = open(&store, "totals");
    assert_eq!(state.offset(), Some(Offset(7)));
    assert_eq!(state.keys(b"a", b"z", 9).unwrap(), [Blob::from("committed")]);
}

#[test]
fn state_from_another_changelog_is_wiped() {
    let store = Store::in_memory();
    let mut state = open(&store, "totals");
    put(&mut state, b"old", 1);
    commit(&mut state, 1).unwrap();

    let mut state = State::open(&store, id("totals"), TopicId([2; 16])).unwrap();
    assert_eq!((state.offset(), store.stored_states()), (None, vec![]));
    commit(&mut state, 0).unwrap();
    assert_eq!(get(&mut state, b"old"), None);
}

#[test]
fn f7_an_unreadable_store_starts_afresh() {
    fn scribble(dir: &Path) {
        for path in fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path()) {
            if path.is_dir() { scribble(&path) } else { fs::write(path, "scribbled over").unwrap() }
        }
    }
    let dir = tempfile::tempdir().unwrap();
    commit(&mut open(&Store::open(dir.path(), 8 << 20).unwrap(), "totals"), 1).unwrap();
    scribble(&dir.path().join("runs"));

    let store = Store::open(dir.path(), 8 << 20).unwrap();
    assert_eq!((open(&store, "totals").offset(), store.stored_states()), (None, vec![]));
}

#[test]
fn a_newer_store_is_refused_by_name() {
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("format-version"), "2\n").unwrap();
    let message = Store::open(dir.path(), 8 << 20).err().unwrap().to_string();
    assert!(message.contains("format version 2") && message.contains(dir.path().to_str().unwrap()), "{message}");
}

#[test]
fn the_store_works_again_once_the_disk_does() {
    let dir = tempfile::tempdir().unwrap();
    let (store, runs, aside) = (Store::open(dir.path(), 0).unwrap(), dir.path().join("runs"), dir.path().join("aside"));
    let (mut state, mut neighbour) = (open(&store, "totals"), open(&store, "other"));
    put(&mut neighbour, b"kept", 5);
    commit(&mut neighbour, 1).unwrap();
    neighbour.discard_open();

    fs::rename(&runs, &aside).unwrap();
    fs::write(&runs, "in the way").unwrap();
    put(&mut state, b"a", 1);
    assert!(commit(&mut state, 1).unwrap_err().to_string().starts_with("cannot write the state in"));

    fs::remove_file(&runs).unwrap();
    fs::rename(&aside, &runs).unwrap();
    let mut state = open(&store, "totals");
    assert_eq!(state.offset(), None);
    commit(&mut state, 1).unwrap();
    assert_eq!(get(&mut neighbour, b"kept"), Some(5));
}

#[test]
fn f3_damage_in_one_file_costs_only_its_own_state() {
    let dir = tempfile::tempdir().unwrap();
    let store = Store::open(dir.path(), 0).unwrap();
    for step in ["totals", "other"] {
        let mut state = open(&store, step);
        put(&mut state, b"key", 5);
        commit(&mut state, 1).unwrap();
    }
    let mut first = fs::read(dir.path().join("runs/0")).unwrap();
    first[6] ^= 1;
    fs::write(dir.path().join("runs/0"), first).unwrap();

    let error = open(&store, "totals").find(b"key", decode).unwrap_err();
    assert!(matches!(error, StateError::Unreadable { .. }) && error.to_string().contains("runs/0"), "{error}");
    assert_eq!((store.stored_states(), get(&mut open(&store, "other"), b"key")), (vec![id("other")], Some(5)));
}

#[test]
fn one_store_at_a_time_has_a_directory() {
    let dir = tempfile::tempdir().unwrap();
    let first = Store::open(dir.path(), 0).unwrap();
    assert!(Store::open(dir.path(), 0).err().unwrap().to_string().ends_with("another process is using it"));
    first.close();
    Store::open(dir.path(), 0).unwrap();
    commit(&mut open(&first, "totals"), 1).unwrap_err();
}

#[test]
fn the_cache_keeps_to_its_memory() {
    let mut state = open(&Store::in_memory(), "totals");
    state.set_memory_bytes(10_000);
    (0..2000u64).for_each(|n| put(&mut state, &n.to_be_bytes(), n));
    commit(&mut state, 1).unwrap();
    for n in 0..2000u64 {
        assert_eq!(get(&mut state, &n.to_be_bytes()), Some(n));
        state.trim();
        assert!(state.used_bytes() <= 10_000);
    }
}

#[test]
fn a_scan_of_a_large_cache_skips_what_was_deleted() {
    let mut state = open(&Store::in_memory(), "totals");
    // Some keys are too long to be warmed.
    let key = |n: u64| n.to_be_bytes().repeat(if n.is_multiple_of(7) { 10 } else { 1 });
    (0..5000).for_each(|n| put(&mut state, &key(n), n));
    commit(&mut state, 1).unwrap();
    for n in (0..5000).step_by(2) {
        let slot = state.find(&key(n), decode).unwrap();
        state.take::<Number>(slot);
    }
    assert!(state.is_large());
    let kept = Vec::from_iter((1..5000).step_by(2).map(|n| Blob::from(key(n))));
    assert_eq!(state.keys(&[], &[1], 5000).unwrap(), kept);
}

#[test]
fn long_keys_that_came_and_went_count_against_the_memory() {
    let store = Store::in_memory();
    let mut state = open(&store, "totals");
    state.set_memory_bytes(30_000);
    for end in 1..200u8 {
        put(&mut state, &[end; 1000], 1);
        let slot = state.find(&[end - 1; 1000], decode).unwrap();
        state.take::<Number>(slot);
        state.seal(state.encode_open());
        state.commit(Offset(end.into())).unwrap();
    }
    assert!(open(&store, "totals").offset() > Some(Offset(180)));
}

#[test]
fn timers_come_due_in_order_from_every_layer() {
    let (mut state, mut timers) = (open(&Store::in_memory(), "totals"), Timers::default());
    timers.set(&mut state, 30, b"disk").unwrap();
    commit(&mut state, 1).unwrap();
    assert_eq!(timers.due(&mut state, 29, 9).unwrap(), []);
    timers.set(&mut state, -5, b"sealed").unwrap();
    state.seal(state.encode_open());
    timers.set(&mut state, 10, b"open").unwrap();
    timers.set(&mut state, 31, b"later").unwrap();

    let due = [(-5, Blob::from("sealed")), (10, Blob::from("open")), (30, Blob::from("disk"))];
    assert_eq!(timers.due(&mut state, 30, 9).unwrap(), due);
    timers.cancel(&mut state, -5, b"sealed").unwrap();
    assert_eq!(timers.due(&mut state, 30, 1).unwrap(), due[1..2]);
}

#[test]
fn f3_a_state_with_an_undecodable_value_stays_wiped_when_it_is_closed() {
    let store = Store::in_memory();
    let (mut state, mut neighbour) = (open(&store, "totals"), open(&store, "other"));
    put(&mut neighbour, b"kept", 1);
    commit(&mut neighbour, 1).unwrap();
    state.restore(b"bad", Some(b"?"));
    state.advance_to(Offset(1)).unwrap();
    state.restore(b"late", Some(&[0; 8]));
    state.advance_to(Offset(2)).unwrap();

    assert!(matches!(state.find(b"bad", decode), Err(StateError::Unreadable { .. })));
    state.write().unwrap_err();
    assert_eq!(open(&store, "totals").offset(), None);
    assert_eq!(get(&mut open(&store, "other"), b"kept"), Some(1));
}

#[test]
fn f3_a_state_is_dated_by_the_last_end_that_it_reached() {
    const HOUR: i64 = 3_600_000;
    let store = Store::in_memory();
    let mut state = open(&store, "totals");
    state.observe_end(Offset(5), HOUR).unwrap();
    state.advance_to(Offset(2)).unwrap();
    state.observe_end(Offset(6), 2 * HOUR).unwrap();
    state.observe_end(Offset(9), 3 * HOUR).unwrap();
    assert_eq!(open(&store, "totals").caught_up_at(), Some(HOUR));

    state.advance_to(Offset(7)).unwrap();
    let after_a_crash = open(&store, "totals");
    assert_eq!((after_a_crash.offset(), after_a_crash.caught_up_at()), (Some(Offset(7)), Some(2 * HOUR)));
}

#[test]
fn a_handle_whose_lease_was_revoked_never_writes_again() {
    let store = Store::in_memory();
    let lent = store.with_new_lease();
    let mut stuck = open(&lent, "totals");
    put(&mut stuck, b"key", 1);
    commit(&mut stuck, 1).unwrap();
    put(&mut stuck, b"key", 2);

    lent.revoke_lease();
    let mut sibling = open(&store.with_new_lease(), "totals");
    put(&mut sibling, b"key", 3);
    commit(&mut sibling, 3).unwrap();

    commit(&mut stuck, 2).unwrap_err();
    stuck.wipe().unwrap_err();
    assert!(State::open(&lent, id("totals"), TopicId([2; 16])).is_err());
    let mut state = open(&store, "totals");
    assert_eq!((state.offset(), get(&mut state, b"key")), (Some(Offset(3)), Some(3)));
}
