//! Real folders. Where the result depends on time the clock is made up; the last tests use real events and threads.

use std::fs;
use std::io::Write;
use std::os::unix::fs::symlink;
use std::time::Instant;

use tempfile::TempDir;

use super::debounce::Debouncer;
use super::events::EventHints;
use super::scan::Scanner;
use super::*;
use anabranch_engine::definition::{Definition, Document, Variables};

const NOTHING: [&str; 0] = [];
/// A quiet period that no test outlasts, so that what arrives cannot have waited for it.
const NEVER: Duration = Duration::from_secs(3600);

/// A folder `root` inside a temporary one, with a scanner and a debouncer on a made-up clock.
struct Folder {
    _outer: TempDir,
    root: PathBuf,
    scanner: Scanner,
    debouncer: Debouncer,
    hints: EventHints,
    now: Instant,
}

impl Folder {
    fn missing() -> Self {
        let outer = TempDir::new().unwrap();
        let root = outer.path().canonicalize().unwrap().join("root");
        let (scanner, debouncer) = (Scanner::new(&root, std::sync::Arc::new(references)), Debouncer::new(QUIET_PERIOD));
        Self { _outer: outer, root, scanner, debouncer, hints: EventHints::default(), now: Instant::now() }
    }

    fn with(files: &[(&str, &str)]) -> Self {
        let folder = Self::missing();
        fs::create_dir(&folder.root).unwrap();
        files.iter().for_each(|(path, text)| folder.write(path, text));
        folder
    }

    /// A folder with `a.yaml`, whose first snapshot has been taken.
    fn started() -> Self {
        let mut folder = Self::with(&[("a.yaml", "old")]);
        assert_eq!(folder.pass(10), ["a.yaml=old"]);
        folder
    }

    fn path(&self, path: &str) -> PathBuf {
        self.root.parent().unwrap().join(path.strip_prefix("../").map_or(Path::new("root").join(path), PathBuf::from))
    }

    fn write(&self, path: &str, bytes: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(path).parent().unwrap()).unwrap();
        fs::write(self.path(path), bytes).unwrap();
    }

    fn rename(&mut self, from: &str, to: &str) {
        fs::rename(self.path(from), self.path(to)).unwrap();
        self.hints.renamed.insert(self.path(to));
    }

    fn save(&mut self, path: &str, bytes: impl AsRef<[u8]>) {
        self.write(".saving", bytes);
        self.rename(".saving", path);
    }

    fn link(&self, path: &str, target: &str) {
        symlink(target, self.path(".linking")).unwrap();
        fs::rename(self.path(".linking"), self.path(path)).unwrap();
    }

    fn scan(&mut self) -> Option<WatchResult> {
        let scan = self.scanner.scan(self.now, &std::mem::take(&mut self.hints));
        self.debouncer.observe(self.now, scan.as_ref().map(|scan| &scan.listing).map_err(Clone::clone), false)
    }

    /// What is published while `millis` pass, with a scan every 10.
    fn pass(&mut self, millis: u64) -> Vec<String> {
        let mut outcomes = Vec::new();
        for _ in 0..millis / 10 {
            outcomes.extend(self.scan().map(describe));
            self.now += Duration::from_millis(10);
        }
        outcomes
    }
}

fn describe(outcome: WatchResult) -> String {
    let file = |(path, content): (PathBuf, Content)| match content {
        Ok(bytes) => format!("{}={}", path.display(), String::from_utf8_lossy(&bytes)),
        Err(why) => format!("{}!{}", path.display(), why.split(':').next().unwrap()),
    };
    match outcome {
        Ok(snapshot) => snapshot.files.into_iter().map(file).collect::<Vec<_>>().join(", "),
        Err(WatchError::Missing(_)) => "missing".to_owned(),
        Err(WatchError::Unreadable { .. }) => "unreadable".to_owned(),
    }
}

#[test]
fn a_kubernetes_layout_is_loaded_once_and_its_swap_is_one_edit() {
    let mut folder = Folder::with(&[("..2025_1/a.yaml", "a1"), ("..2025_1/b.yaml", "b1")]);
    folder.link("..data", "..2025_1");
    folder.link("a.yaml", "..data/a.yaml");
    folder.link("b.yaml", "..data/b.yaml");
    assert_eq!(folder.pass(500), ["a.yaml=a1, b.yaml=b1"]);

    folder.write("..2025_2/a.yaml", "a2");
    folder.write("..2025_2/b.yaml", "b2");
    assert_eq!(folder.pass(500), NOTHING);
    folder.link("..data", "..2025_2");
    assert_eq!(folder.pass(10), ["a.yaml=a2, b.yaml=b2"]);
    fs::remove_dir_all(folder.path("..2025_1")).unwrap();
    assert_eq!(folder.pass(500), NOTHING);
}

#[test]
fn a_change_with_no_event_is_noticed_even_with_the_same_size_and_time() {
    let mut folder = Folder::started();
    assert_eq!(folder.pass(3000), NOTHING);
    let modified = fs::metadata(folder.path("a.yaml")).unwrap().modified().unwrap();
    folder.write("a.yaml", "new");
    fs::File::options().write(true).open(folder.path("a.yaml")).unwrap().set_modified(modified).unwrap();
    folder.now += Duration::from_secs(30);
    assert_eq!(folder.pass(500), ["a.yaml=new"]);
}

#[test]
fn saving_through_a_temporary_file_is_one_edit_at_once() {
    let mut folder = Folder::started();
    folder.write("a.yaml.tmp", "new");
    assert_eq!(folder.pass(500), NOTHING);
    folder.rename("a.yaml.tmp", "a.yaml");
    assert_eq!(folder.pass(10), ["a.yaml=new"]);
    assert_eq!(folder.pass(500), NOTHING);
}

#[test]
fn saving_by_renaming_the_old_file_away_is_one_edit_and_never_a_removal() {
    let mut folder = Folder::started();
    folder.rename("a.yaml", "a.yaml~");
    assert_eq!(folder.pass(250), NOTHING);
    folder.write("a.yaml", "");
    assert_eq!(folder.pass(250), NOTHING);
    folder.write("a.yaml", "new");
    assert_eq!(folder.pass(1000), ["a.yaml=new"]);
}

#[test]
fn a_valid_prefix_written_in_place_is_never_seen_and_a_removal_waits_too() {
    let mut folder = Folder::started();
    let mut file = fs::File::create(folder.path("a.yaml")).unwrap();
    for part in ["prefix", " and the rest"] {
        assert_eq!(folder.pass(290), NOTHING);
        file.write_all(part.as_bytes()).unwrap();
    }
    assert_eq!(folder.pass(300), NOTHING);
    assert_eq!(folder.pass(10), ["a.yaml=prefix and the rest"]);

    fs::remove_file(folder.path("a.yaml")).unwrap();
    assert_eq!(folder.pass(300), NOTHING);
    assert_eq!(folder.pass(10), [""]);
}

#[test]
fn an_empty_folder_is_fine_and_a_missing_one_is_picked_up_once_it_is_made() {
    assert_eq!(Folder::with(&[]).pass(500), [""]);

    let mut folder = Folder::missing();
    assert_eq!(folder.pass(500), ["missing"]);
    fs::create_dir(&folder.root).unwrap();
    assert_eq!(folder.pass(50), NOTHING);
    folder.write("a.yaml", "1");
    assert_eq!(folder.pass(1000), ["a.yaml=1"]);
}

#[test]
fn an_unreadable_folder_is_not_everything_deleted() {
    let mut folder = Folder::started();
    // A file in its place is unreadable as a folder even to the superuser, whom permissions do not stop.
    folder.rename("../root", "../away");
    folder.write("../root", "");
    assert_eq!(folder.pass(1000), ["unreadable"]);
    fs::remove_file(&folder.root).unwrap();
    folder.rename("../away", "../root");
    assert_eq!(folder.pass(1000), ["a.yaml=old"]);
}

#[test]
fn an_unreadable_subfolder_keeps_its_files_and_holds_back_no_other() {
    let mut folder = Folder::with(&[("../elsewhere/b.yaml", "b")]);
    folder.link("sub", "../elsewhere");
    assert_eq!(folder.pass(10), ["sub/b.yaml=b"]);
    folder.link("sub", "sub");
    folder.write("a.yaml", "a");
    assert_eq!(folder.pass(1000), ["a.yaml=a, sub!cannot read the folder, sub/b.yaml=b"]);
    folder.link("sub", "../elsewhere");
    assert_eq!(folder.pass(1000), ["a.yaml=a, sub/b.yaml=b"]);
}

#[test]
fn a_folder_that_is_replaced_is_one_change() {
    let mut folder = Folder::started();
    folder.write("../next/a.yaml", "new");
    folder.write("../next/b.yaml", "b");
    fs::rename(&folder.root, folder.path("../previous")).unwrap();
    assert_eq!(folder.pass(100), NOTHING);
    fs::rename(folder.path("../next"), &folder.root).unwrap();
    assert_eq!(folder.pass(1000), ["a.yaml=new, b.yaml=b"]);
}

#[test]
fn leftovers_of_editors_are_ignored_and_subfolders_are_read() {
    let ignored = ["a.yaml~", ".a.yaml.swp", "a.yaml.rpmnew", "#a.yaml#", ".#a.yaml", ".git/x.yaml", "notes.txt"];
    let mut folder = Folder::with(&[("a.yaml", "a"), ("sub/deep/b.yml", "b"), ("C.YAML", "c"), ("d.yaml/e.yaml", "e")]);
    ignored.iter().for_each(|path| folder.write(path, "no"));
    assert_eq!(folder.pass(500), ["C.YAML=c, a.yaml=a, d.yaml/e.yaml=e, sub/deep/b.yml=b"]);
}

#[test]
fn a_file_saved_in_another_encoding_or_style_is_the_same_topology() {
    let plain =
        "name: t\nsources:\n  a: {topic: a, start: latest}\n  b: {topic: b, start: latest}\nflows:\n  f: {from: a}\n";
    let merged =
        "---\nname: t\nsources:\n  a: &a {topic: a, start: latest}\n  b: {<<: *a, topic: b}\nflows:\n  f: {from: a}\n";
    let marked = format!("\u{feff}{}", plain.replace('\n', "\r\n"));
    let utf16 = |to_bytes: fn(u16) -> [u8; 2]| marked.encode_utf16().flat_map(to_bytes).collect::<Vec<_>>();
    let saves = [plain.into(), merged.into(), marked.clone().into(), utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)];

    let mut folder = Folder::started();
    let canonical_forms = saves.map(|bytes| {
        folder.save("a.yaml", bytes);
        let (_, content) = folder.scan().unwrap().unwrap().files.pop_first().unwrap();
        let document = Document::from_bytes("a.yaml", &content.unwrap()).unwrap();
        serde_json::to_string(&Definition::parse(&document, &Variables::default()).unwrap()).unwrap()
    });
    assert!(canonical_forms.iter().all(|form| *form == canonical_forms[0]), "{canonical_forms:#?}");
}

#[test]
fn links_that_loop_or_lead_upwards_list_nothing_twice() {
    let mut folder = Folder::with(&[("sub/a.yaml", "a"), ("../beside.yaml", "no")]);
    for (path, target) in [("here", "."), ("sub/up", ".."), ("above", ".."), ("alias", "sub"), ("knot", "knot")] {
        folder.link(path, target);
    }
    assert_eq!(folder.pass(500), ["sub/a.yaml=a"]);
}

#[test]
fn what_is_no_ordinary_file_is_listed_with_the_reason() {
    let mut folder = Folder::with(&[]);
    folder.link("dangling.yaml", "nowhere");
    folder.link("knot.yaml", "knot.yaml");
    assert!(std::process::Command::new("mkfifo").arg(folder.path("pipe.yaml")).status().unwrap().success());
    fs::File::create(folder.path("huge.yaml")).unwrap().set_len(4 << 20).unwrap();
    let reasons = [
        "dangling.yaml!this link leads to no file",
        "huge.yaml!the file is too large",
        "knot.yaml!cannot read the file",
        "pipe.yaml!this is not a regular file",
    ];
    assert_eq!(folder.pass(500), [reasons.join(", ")]);
}

async fn next(watcher: &mut Watcher) -> String {
    describe(tokio::time::timeout(Duration::from_secs(60), watcher.next()).await.expect("the watcher stayed silent"))
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn events_let_a_rename_skip_the_quiet_that_a_write_must_wait_for() {
    let mut folder = Folder::with(&[("a.yaml", "old"), ("sub/b.yaml", "old")]);
    let mut watcher = Watcher::start_with(&folder.root, std::sync::Arc::new(references), NEVER, FolderWatches::connect);
    assert_eq!(next(&mut watcher).await, "a.yaml=old, sub/b.yaml=old");
    folder.write("a.yaml", "half");
    folder.write("c.yaml", "half");
    folder.save("sub/b.yaml", "new");
    assert_eq!(next(&mut watcher).await, "a.yaml=old, sub/b.yaml=new");
}

#[cfg(target_os = "linux")]
#[test]
fn reading_the_folder_fires_no_event() {
    let mut folder = Folder::with(&[("a.yaml", "a")]);
    let queue = Arc::new(EventQueue::default());
    let mut events = FolderWatches::connect(queue.clone());
    assert!(events.watch(folder.scanner.scan(folder.now, &folder.hints).unwrap().folders, false));
    folder.pass(100);
    // Events come in order, so any that the scans fired would arrive before this one.
    folder.write("../marker", "");
    folder.rename("../marker", "marker");
    let hints = queue.wait(Instant::now() + Duration::from_secs(60)).unwrap().hints;
    assert_eq!((hints.renamed.len(), hints.written.len()), (1, 0));
}

#[tokio::test]
async fn without_events_scanning_alone_follows_the_folder() {
    let folder = Folder::missing();
    let mut watcher =
        Watcher::start_with(&folder.root, std::sync::Arc::new(references), QUIET_PERIOD, |_| FolderWatches::default());
    assert_eq!(next(&mut watcher).await, "missing");
    folder.write("../made/a.yaml", "1");
    fs::rename(folder.path("../made"), &folder.root).unwrap();
    assert_eq!(next(&mut watcher).await, "a.yaml=1");
}

#[tokio::test]
async fn a_scan_on_request_has_the_callers_own_change_with_or_without_events() {
    for connect in [FolderWatches::connect, |_| FolderWatches::default()] {
        let mut folder = Folder::with(&[("a.yaml", "old")]);
        let mut watcher = Watcher::start_with(&folder.root, std::sync::Arc::new(references), QUIET_PERIOD, connect);
        assert_eq!(next(&mut watcher).await, "a.yaml=old");
        folder.save("b.yaml", "new");
        assert_eq!(describe(watcher.scan_now().await), "a.yaml=old, b.yaml=new");
        assert!(!watcher.outcomes.has_changed().unwrap(), "it must not be repeated");
    }
}

#[tokio::test]
async fn a_scan_on_request_does_not_wait_for_a_removal() {
    let folder = Folder::with(&[("a.yaml", "old")]);
    let mut watcher = Watcher::start_with(&folder.root, std::sync::Arc::new(references), NEVER, FolderWatches::connect);
    assert_eq!(next(&mut watcher).await, "a.yaml=old");
    fs::remove_file(folder.path("a.yaml")).unwrap();
    assert_eq!(describe(watcher.scan_now().await), "");
}

#[tokio::test]
async fn dropping_the_watcher_ends_its_thread() {
    let folder = Folder::with(&[]);
    let watcher = Watcher::start(&folder.root, std::sync::Arc::new(references));
    let mut outcomes = watcher.outcomes.clone();
    drop(watcher);
    let closed = async { while outcomes.changed().await.is_ok() {} };
    tokio::time::timeout(Duration::from_secs(60), closed).await.unwrap();
}

/// In these tests a file refers to each of its words that ends in `.csv`, and so does a file that is referred to.
fn references(bytes: &[u8], read: &mut dyn FnMut(&Path) -> Content) -> Option<()> {
    let text = str::from_utf8(bytes).ok().filter(|text| *text != "broken")?;
    for word in text.split_whitespace().filter(|word| word.ends_with(".csv")) {
        read(Path::new(word)).ok().and_then(|content| references(&content, read));
    }
    Some(())
}

#[test]
fn a_topology_and_its_lookup_file_changed_together_come_in_one_snapshot() {
    let mut folder = Folder::with(&[("a.yaml", "1 r.csv"), ("r.csv", "r1"), ("s.csv", "s1")]);
    assert_eq!(folder.pass(500), ["a.yaml=1 r.csv, r.csv=r1"]);
    folder.write("r.csv", "half");
    folder.save("a.yaml", "2 r.csv");
    assert_eq!(folder.pass(200), NOTHING);
    folder.write("r.csv", "r2");
    assert_eq!(folder.pass(1000), ["a.yaml=2 r.csv, r.csv=r2"]);

    folder.save("r.csv", "r3");
    assert_eq!(folder.pass(10), ["a.yaml=2 r.csv, r.csv=r3"]);
    folder.save("a.yaml", "broken");
    assert_eq!(folder.pass(1000), ["a.yaml=broken, r.csv=r3"]);
    folder.save("a.yaml", "3 s.csv");
    assert_eq!(folder.pass(1000), ["a.yaml=3 s.csv, s.csv=s1"]);
}

#[test]
fn a_referenced_file_is_found_when_it_appears_and_so_is_what_it_imports() {
    let mut folder = Folder::with(&[("sub/a.yaml", "../data/r.csv"), ("sub/i.csv", "i1")]);
    assert_eq!(folder.pass(500), ["sub/a.yaml=../data/r.csv"]);
    folder.write("data/r.csv", "i.csv");
    assert_eq!(folder.pass(1000), ["data/r.csv=i.csv, sub/a.yaml=../data/r.csv, sub/i.csv=i1"]);
}

#[test]
fn no_file_outside_the_folder_is_read_by_its_path_or_by_a_link() {
    let mut folder = Folder::with(&[("a.yaml", "../out.csv l.csv"), ("../out.csv", "secret")]);
    folder.link("l.csv", "../out.csv");
    let refused = "l.csv!a link may not lead out of the folder of topologies";
    assert_eq!(folder.pass(500), [format!("a.yaml=../out.csv l.csv, {refused}")]);
}
