//! `anabranch top`, among 300 topologies and on a real terminal.

use std::fs::File;
use std::io::{Read, Write};
use std::sync::{Arc, Mutex};

use anabranch::TaskState;
use rustix::fs::{Mode, OFlags};
use rustix::process::{Pid, Signal, kill_process};
use rustix::pty::{OpenptFlags, grantpt, openpt, ptsname, unlockpt};
use rustix::termios::{LocalModes, Winsize, tcgetattr, tcsetwinsize};

use crate::process::{eventually, until};
use crate::sandbox::{Running, Sandbox};

/// A command on a pseudo-terminal, and an emulator that shows what a user would see there.
struct Terminal {
    command: Running,
    keyboard: File,
    device: File,
    emulator: Arc<Mutex<vt100::Parser>>,
}

impl Terminal {
    /// It has 24 rows of 80 columns.
    fn open(sandbox: &Sandbox, arguments: &[&str]) -> Self {
        let keyboard = File::from(openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY).unwrap());
        rustix::io::fcntl_setfd(&keyboard, rustix::io::FdFlags::CLOEXEC).unwrap();
        grantpt(&keyboard).and_then(|()| unlockpt(&keyboard)).unwrap();
        let (name, flags) = (ptsname(&keyboard, Vec::new()).unwrap(), OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC);
        let mut device = File::from(rustix::fs::open(name, flags, Mode::empty()).unwrap());
        tcsetwinsize(&device, Winsize { ws_row: 24, ws_col: 80, ws_xpixel: 0, ws_ypixel: 0 }).unwrap();
        device.write_all(b"the shell's screen").unwrap();

        let emulator = Arc::new(Mutex::new(vt100::Parser::new(24, 80, 0)));
        let (mut display, shared) = (keyboard.try_clone().unwrap(), emulator.clone());
        std::thread::spawn(move || {
            let mut bytes = [0; 1 << 16];
            while let Ok(count @ 1..) = display.read(&mut bytes) {
                shared.lock().unwrap().process(&bytes[..count]);
            }
        });
        let stream = || device.try_clone().unwrap();
        let mut command = sandbox.command(arguments);
        command.env("TERM", "xterm").stdin(stream()).stdout(stream()).stderr(stream());
        Self { command: Running(command.spawn().unwrap()), keyboard, device, emulator }
    }

    fn rows(&self) -> Vec<String> {
        self.emulator.lock().unwrap().screen().rows(0, u16::MAX).collect()
    }

    #[track_caller]
    fn await_rows(&self, what: &str, condition: impl Fn(&[String]) -> bool) {
        until(what, || condition(&self.rows()));
    }

    fn press(&mut self, keys: &str) {
        self.keyboard.write_all(keys.as_bytes()).unwrap();
    }

    fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.command.0), signal).unwrap();
    }

    fn resize(&self, rows: u16, columns: u16) {
        self.emulator.lock().unwrap().screen_mut().set_size(rows, columns);
        tcsetwinsize(&self.device, Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 }).unwrap();
        self.signal(Signal::WINCH);
    }

    #[track_caller]
    fn await_restored(&self) {
        self.await_rows("the shell's screen", |rows| rows.concat() == "the shell's screen");
        let modes = LocalModes::ECHO | LocalModes::ICANON | LocalModes::ISIG;
        until("the shell's modes", || tcgetattr(&self.device).unwrap().local_modes.contains(modes));
        assert!(!self.emulator.lock().unwrap().screen().hide_cursor());
    }

    #[track_caller]
    fn await_clean_exit(&mut self) {
        assert_eq!(eventually("top to exit", || self.command.0.try_wait().unwrap()).code(), Some(0));
        self.await_restored();
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        println!("--- the terminal\n{}", self.rows().join("\n"));
    }
}

fn topology(name: &str, source: &str, step: &str) -> String {
    format!("name: {name}\nsources: {{s: {source}}}\nflows: {{f: {{from: s, steps: [{step}], to: out}}}}\n")
}

fn has_row(rows: &[String], name: &str, state: &str) -> bool {
    rows.iter().any(|row| row.split_whitespace().take(2).eq([name, state]))
}

#[test]
fn among_300_topologies_the_lagging_the_failed_and_the_busy_are_on_the_first_screen() {
    let sandbox = Sandbox::new();
    sandbox.feed("produce calm", "{\"n\":1}").ok();
    sandbox.feed("produce backlog", "{\"n\":1}\n".repeat(5000)).ok();
    // By name, the three would be far down.
    let (lagging, failed, busy) = ("tenant-123", "tenant-207", "tenant-288");
    for name in (0..300).map(|number| format!("tenant-{number:03}")) {
        let costly = format!("filter: 'value.n < 0 || {}'", "[0,1,2,3,4,5,6,7,8,9].exists(x, ".repeat(3) + "x < 0)))");
        let text = match &*name {
            it if it == lagging => {
                topology(it, "{topic: backlog}", "map: value") + "settings: {max_records_per_second: 2}"
            }
            it if it == failed => topology(it, "{topic: calm}", "map: value.absent"),
            it if it == busy => topology(it, "{generate: {every: 5ms, value: {n: sequence}}}", &costly),
            it => topology(it, "{topic: calm}", "map: value"),
        };
        sandbox.write(&format!("topologies/{name}.yaml"), text);
    }
    let process = sandbox.start("--workers 1");
    let url = process.url();
    let mut terminal = Terminal::open(&sandbox, &["top", "--url", &url]);
    terminal.await_rows("all three", |rows| {
        let is_busy = |row: &String| row.starts_with(busy) && !row.trim_end().ends_with(" 0%");
        has_row(rows, lagging, "lagging") && has_row(rows, failed, "failed") && rows.iter().any(is_busy)
    });
    terminal
        .await_rows("every column", |rows| rows[2].split_whitespace().count() == 11 && rows[23].contains("1-20/300"));

    // Without a terminal, it prints the same table once.
    let printed = sandbox.run(&format!("top --url {url}")).ok();
    assert!(printed.lines().count() == 3 + 300 && !printed.contains('\x1b'), "{printed}");
    for name in [lagging, failed, busy] {
        assert!(printed.lines().take(23).any(|line| line.starts_with(name)), "{printed}");
    }
    assert_eq!(sandbox.run(&format!("top --sort lag --json --url {url}")).json_lines()[0][0]["name"], lagging);

    for (keys, first) in
        [("c", busy), ("l", lagging), ("\x1b[D", "tenant-000"), ("\x1b[6~", "tenant-020"), ("a", failed)]
    {
        terminal.press(keys);
        terminal.await_rows(first, |rows| rows[3].starts_with(first));
    }
    terminal.resize(30, 160);
    terminal
        .await_rows("the reason", |rows| rows[3].contains("tenant-207/s/0: topic") && rows[29].contains("1-26/300"));
    terminal.resize(24, 80);
    terminal.press("q");
    terminal.await_clean_exit();
}

#[test]
fn top_outlives_a_restart_and_gives_the_terminal_back_however_it_ends() {
    let sandbox = Sandbox::new();
    sandbox.feed("produce in", "1").ok();
    sandbox.write("topologies/first.yaml", topology("first", "{topic: in}", "map: value"));
    let process = sandbox.start("--workers 1");
    process.await_tasks("first", 1, TaskState::Running);
    let url = process.url();
    let open = || {
        let terminal = Terminal::open(&sandbox, &["top", "--url", &url]);
        terminal.await_rows("the topology", |rows| has_row(rows, "first", "running"));
        terminal
    };

    let mut terminal = open();
    terminal.signal(Signal::TERM);
    terminal.await_clean_exit();

    let mut terminal = open();
    process.stop();
    terminal
        .await_rows("the outage", |rows| rows[1].contains("old: cannot reach") && has_row(rows, "first", "running"));
    sandbox.run(&format!("top --url {url}")).fails(1, "cannot reach");
    sandbox.write("topologies/second.yaml", topology("second", "{topic: in}", "map: value * 2"));
    let _process = sandbox.start(&format!("--workers 1 --listen {}", url.trim_start_matches("http://")));
    terminal.await_rows("new figures", |rows| rows[1].is_empty() && has_row(rows, "second", "running"));

    terminal.press("\x1a");
    terminal.await_restored();
    // It may not have stopped yet when the first signal comes.
    until("the screen after Ctrl-Z", || {
        terminal.signal(Signal::CONT);
        has_row(&terminal.rows(), "first", "running")
    });
    terminal.press("\x03");
    terminal.await_clean_exit();
}
