use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::time::{Duration, Instant};

use super::*;
use crate::state::Blob;
use anabranch_types::{Name, Offset, TopicId};

type Model = BTreeMap<Blob, Blob>;

fn id() -> StateId {
    (Name::new("shop"), Name::new("totals"), 0)
}

fn open(dir: &Path) -> Disk {
    Disk::open(Files::open(dir, 1 << 20).unwrap()).unwrap()
}

fn at(offset: usize) -> Checkpoint {
    Checkpoint { changelog: TopicId::default(), offset: Offset(offset as i64), caught_up_at: 0 }
}

fn key(number: usize) -> Blob {
    format!("{}{number}", "a long start that many keys share ".repeat(number % 2)).into()
}

/// Writes random changes, and adds the state after them to `history`. Some values are larger than a block, so that an
/// SSTable has many blocks and a merged one has several sections.
fn write(tree: &LsmTree, history: &mut Vec<Model>, random: &mut fastrand::Rng) {
    let mut change = |count| {
        let max_bytes = if random.u8(..4) == 0 { 6000 } else { 200 };
        let value = (random.u8(..3) > 0).then(|| vec![count as u8; random.usize(..max_bytes)].into());
        (key(random.usize(..600)), value)
    };
    let changes: BTreeMap<_, Option<Blob>> = (0..history.len() * 7 % 90).map(&mut change).collect();
    tree.write(changes.iter().map(|(key, value)| (key, value.as_ref())), at(history.len())).unwrap();
    let mut model = history.last().cloned().unwrap_or_default();
    model.retain(|key, _| !changes.contains_key(key));
    model.extend(changes.into_iter().filter_map(|(key, value)| Some((key, value?))));
    history.push(model);
}

fn read(tree: &LsmTree) -> io::Result<Model> {
    let found = (0..600).map(key).filter_map(|key| tree.get(&key).map(|value| Some((key, value?))).transpose());
    let model: Model = found.collect::<io::Result<_>>()?;
    assert!(tree.keys(&[], &[u8::MAX], usize::MAX)?.iter().eq(model.keys()));
    Ok(model)
}

fn files_in(dir: &Path) -> BTreeMap<std::path::PathBuf, Vec<u8>> {
    let paths = fs::read_dir(dir.join("runs")).unwrap().map(|entry| entry.unwrap().path());
    paths.map(|path| (path.clone(), fs::read(path).unwrap())).collect()
}

fn wait_for_at_most(files: usize, disk: &Disk) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while disk.files.list().unwrap().len() > files {
        assert!(Instant::now() < deadline, "the files {:?} are never merged", disk.files.list());
        std::thread::sleep(Duration::from_millis(5));
    }
}

#[test]
fn reads_are_right_while_sstables_merge_and_across_restarts() {
    let (dir, mut history, mut random) = (tempfile::tempdir().unwrap(), Vec::new(), fastrand::Rng::with_seed(1));
    for _ in 0..6 {
        let disk = open(dir.path());
        let tree = disk.tree(&id());
        assert_eq!(tree.checkpoint(), history.len().checked_sub(1).map(at));
        for _ in 0..20 {
            write(&tree, &mut history, &mut random);
            disk.schedule_merges(&tree);
            assert_eq!(read(&tree).unwrap(), *history.last().unwrap());
        }
    }
    // Closing interrupts a merge under way and leaves its file incomplete, so the merges that are due finish here.
    let disk = open(dir.path());
    let tree = disk.tree(&id());
    while let Some(merge) = tree.plan_merge(0..u64::MAX) {
        merge.run();
    }
    assert_eq!(read(&tree).unwrap(), *history.last().unwrap());
    let has_sections = |file| SsTable::open(&disk.files, file).is_ok_and(|sstable| sstable.sections().len() > 2);
    assert!(disk.files.list().unwrap().into_iter().any(has_sections));
}

#[test]
fn a_large_merge_is_done_in_the_background_and_outlasts_a_restart() {
    let dir = tempfile::tempdir().unwrap();
    let disk = open(dir.path());
    let (tree, value) = (disk.tree(&id()), Blob::from(vec![7; merge::LARGE_MERGE_BYTES as usize / 4]));
    for number in 0..4 {
        tree.write([(&key(number), Some(&value))].into_iter(), at(number)).unwrap();
    }
    assert!(tree.has_merge_due(merge::LARGE_MERGE_BYTES..u64::MAX));
    disk.schedule_merges(&tree);
    wait_for_at_most(1, &disk);
    drop(disk);

    let disk = open(dir.path());
    let tree = disk.tree(&id());
    assert_eq!(tree.checkpoint(), Some(at(3)));
    assert!((0..4).all(|number| tree.get(&key(number)).unwrap().as_ref() == Some(&value)));
}

#[test]
fn sstables_stay_few_and_what_was_deleted_is_freed() {
    let disk = Disk::in_memory();
    let (tree, mut most_sstables, mut most_bytes) = (disk.tree(&id()), 0, 0);
    // A window of a thousand keys slides over fifty thousand.
    for turn in 0..500 {
        let added = (1000..1100).map(|number| (key(turn * 100 + number), Some(Blob::from([0; 100]))));
        let changes: BTreeMap<_, _> = added.chain((0..100).map(|number| (key(turn * 100 + number), None))).collect();
        tree.write(changes.iter().map(|(key, value)| (key, value.as_ref())), at(turn)).unwrap();
        disk.schedule_merges(&tree);
        (most_sstables, most_bytes) =
            (most_sstables.max(disk.files.list().unwrap().len()), most_bytes.max(tree.size_bytes()));
    }
    assert_eq!(tree.keys(&[], &[u8::MAX], usize::MAX).unwrap().len(), 1000);
    assert!(most_sstables <= 8 && most_bytes < 500_000, "{most_sstables} SSTables, {most_bytes} bytes");
}

/// Any file may be missing, cut short or back from the dead, and any byte may be wrong.
#[test]
fn whatever_a_power_loss_leaves_is_an_earlier_state_or_is_found_out() {
    let mut recovered = 0;
    for seed in 0..40 {
        let (dir, mut history, mut random) = (tempfile::tempdir().unwrap(), Vec::new(), fastrand::Rng::with_seed(seed));
        let (disk, mut ever) = (open(dir.path()), BTreeMap::new());
        let tree = disk.tree(&id());
        for _ in 0..12 {
            write(&tree, &mut history, &mut random);
            ever.extend(files_in(dir.path()));
            tree.plan_merge(0..u64::MAX).into_iter().for_each(merge::Merge::run);
        }
        drop(disk);
        for (path, mut bytes) in ever {
            let at = random.usize(..bytes.len());
            match random.u8(..12) {
                0 => drop(fs::remove_file(path)),
                1 => fs::write(path, &bytes[..at]).unwrap(),
                2 => {
                    bytes[at] ^= 4;
                    fs::write(path, bytes).unwrap();
                }
                _ => fs::write(path, bytes).unwrap(),
            }
        }
        let disk = open(dir.path());
        let tree = disk.tree(&id());
        match (read(&tree), tree.checkpoint()) {
            (Ok(found), Some(checkpoint)) => {
                assert_eq!(found, history[checkpoint.offset.0 as usize], "seed {seed}");
                recovered += 1;
            }
            (Ok(found), None) => assert!(found.is_empty() && files_in(dir.path()).is_empty(), "seed {seed}"),
            (Err(error), _) => assert!(is_damage(&error), "seed {seed}: {error}"),
        }
    }
    assert!(recovered > 20, "{recovered}");
}

#[test]
fn a_merge_that_a_wipe_overtakes_leaves_nothing() {
    let (disk, mut history, mut random) = (Disk::in_memory(), Vec::new(), fastrand::Rng::with_seed(1));
    let tree = disk.tree(&id());
    (0..4).for_each(|_| write(&tree, &mut history, &mut random));
    let merge = tree.plan_merge(0..u64::MAX).unwrap();
    tree.wipe().unwrap();
    history.push(Model::new());
    write(&tree, &mut history, &mut random);
    merge.run();
    assert_eq!((read(&tree).unwrap(), disk.files.list().unwrap().len()), (history.pop().unwrap(), 1));
}

#[test]
fn damage_that_a_merge_meets_is_told_to_the_next_user() {
    let (dir, mut history, mut random) = (tempfile::tempdir().unwrap(), Vec::new(), fastrand::Rng::with_seed(1));
    let disk = open(dir.path());
    let tree = disk.tree(&id());
    (0..4).for_each(|_| write(&tree, &mut history, &mut random));
    fs::write(dir.path().join("runs/2"), "cut short").unwrap();
    tree.plan_merge(0..u64::MAX).unwrap().run();
    assert!(is_damage(&tree.write(std::iter::empty(), at(9)).unwrap_err()));
    assert_eq!(files_in(dir.path()).len(), 4);
}

#[test]
fn a_writer_that_outruns_the_merge_threads_merges_too_and_they_finish_without_another_write() {
    let (dir, mut history, mut random) = (tempfile::tempdir().unwrap(), Vec::new(), fastrand::Rng::with_seed(1));
    let disk = open(dir.path());
    let tree = disk.tree(&id());
    (0..merge_threads::TOO_MANY_SSTABLES * 3).for_each(|_| write(&tree, &mut history, &mut random));
    disk.schedule_merges(&tree);
    wait_for_at_most(8, &disk);
    assert_eq!(read(&tree).unwrap(), history.pop().unwrap());
}

#[test]
fn a_merge_that_the_disk_refuses_loses_nothing_and_makes_way_for_smaller_ones() {
    let (disk, mut history, mut random) = (Disk::in_memory(), Vec::new(), fastrand::Rng::with_seed(1));
    let tree = disk.tree(&id());
    (0..40).for_each(|_| write(&tree, &mut history, &mut random));
    let refused = tree.plan_merge(0..u64::MAX).unwrap();
    tree.end_merge(&refused.sstables, Err(io::ErrorKind::StorageFull.into())).unwrap_err();

    let next = tree.plan_merge(0..u64::MAX).unwrap();
    assert!(merge::size_of_all(&next.sstables) < merge::size_of_all(&refused.sstables) / 2);
    next.run();
    assert_eq!(read(&tree).unwrap(), history.pop().unwrap());
}
