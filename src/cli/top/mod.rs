//! `anabranch top`

mod frame;
mod order;
mod screen;

use std::io::{self, IsTerminal};
use std::time::{Duration, Instant};

use anabranch::http::{Cluster, Remote};
use futures_util::FutureExt;
use tokio::signal::unix::{SignalKind, signal};

use super::failure::{Failure, Outcome};
use super::output::Output;
use super::remote::RemoteArgs;
use super::{measures, signals, status};
use frame::Frame;
use order::Sort;
use screen::{Key, Screen};

const EXAMPLES: &str = "\
Examples:
  anabranch top
  anabranch top --sort cpu
  anabranch top --sort disk | head";

/// As often as an instance renews its rates.
const ASK_EVERY: Duration = Duration::from_secs(2);
/// Figures older than this are marked, even while an answer may still come.
const STALE_AFTER: Duration = Duration::from_secs(7);
const REDRAW_EVERY: Duration = Duration::from_secs(1);

/// Show the topologies live, with those first that fail, lag or take the workers' time
///
/// The capital letters in the last line are keys: `c` sorts by CPU, and `q` quits. Left and Right choose the order too,
/// and Up, Down, Page Up and Page Down scroll. When not on a terminal, it prints the table once.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Top {
    /// The order of the topologies
    #[arg(long, env = "ANABRANCH_SORT", value_name = "ORDER", default_value = "attention")]
    sort: Sort,
    /// Print the topologies once, in that order, as a JSON array
    #[arg(long, env = "ANABRANCH_JSON")]
    json: bool,
    #[command(flatten)]
    remote: RemoteArgs,
}

impl Top {
    pub async fn execute(self) -> Outcome {
        let remote = self.remote.remote()?;
        // A wrong address or token ends the command, before it takes the screen.
        let cluster = read(&remote).await?;
        let is_dumb = std::env::var_os("TERM").is_some_and(|term| term == "dumb");
        if !self.json && !is_dumb && io::stdin().is_terminal() && io::stdout().is_terminal() {
            return keep_showing(&remote, cluster, self.sort).await;
        }
        let mut output = Output::new();
        if self.json {
            output.json(&self.sort.apply(&cluster.topologies))?;
        } else {
            for line in (Frame { cluster: &cluster, outage: None, sort: self.sort }).whole() {
                output.labelled(line.style, &line.text, "")?;
            }
        }
        output.flush()
    }
}

async fn read(remote: &Remote) -> Outcome<Cluster> {
    status::read_cluster(remote, &[("brief", true.to_string())]).await
}

/// While the instance does not answer, the last figures stay, with their age.
async fn keep_showing(remote: &Remote, mut cluster: Cluster, mut sort: Sort) -> Outcome {
    let (mut stop, mut resized) = (signals::stop_requested()?.boxed(), signal(SignalKind::window_change())?);
    let (screen, mut keys) = (Screen::enter()?, screen::keys()?);
    let ask = || tokio::time::sleep(ASK_EVERY).then(|()| read(remote)).boxed();
    let (mut answer, mut answered_at, mut failure) = (ask(), Instant::now(), None);
    let mut first: usize = 0;
    loop {
        let (size, age) = (screen.size(), answered_at.elapsed());
        let cause = failure.as_deref().or((age > STALE_AFTER).then_some("the instance has not answered"));
        let outage = cause.map(|cause| format!("figures are {} old: {cause}", measures::duration(age.as_secs())));
        first = first.min(cluster.topologies.len().saturating_sub(size.page()));
        screen.draw(&Frame { cluster: &cluster, outage, sort }.fitted(size, first))?;

        tokio::select! {
            () = &mut stop => return Ok(()),
            _ = resized.recv() => {}
            () = tokio::time::sleep(REDRAW_EVERY) => {}
            read = &mut answer => {
                match read {
                    Ok(read) => (cluster, answered_at, failure) = (read, Instant::now(), None),
                    Err(Failure::Failed(cause)) => failure = Some(cause),
                    Err(other) => return Err(other),
                }
                answer = ask();
            }
            key = keys.recv() => match key {
                None | Some(Key::Interrupt | Key::Letter('q' | 'Q')) => return Ok(()),
                Some(Key::Suspend) => screen.suspend()?,
                Some(key) => (sort, first) = pressed(key, sort, first, size.page()),
            },
        }
    }
}

/// The order and the first row after `key`. A new order begins at its top.
fn pressed(key: Key, sort: Sort, first: usize, page: usize) -> (Sort, usize) {
    match key {
        Key::Up => (sort, first.saturating_sub(1)),
        Key::Down => (sort, first + 1),
        Key::PageUp => (sort, first.saturating_sub(page)),
        Key::PageDown | Key::Letter(' ') => (sort, first + page),
        Key::Home => (sort, 0),
        Key::End => (sort, usize::MAX),
        Key::Left => (sort.moved(-1), 0),
        Key::Right => (sort.moved(1), 0),
        Key::Letter(letter) => Sort::of_key(letter).map_or((sort, first), |chosen| (chosen, 0)),
        Key::Interrupt | Key::Suspend => (sort, first),
    }
}
