//! The contract on a file and in a simulation, and what only this log does.

mod clean_up;
mod file;
mod members;

use std::time::Duration;

use tempfile::TempDir;

use super::*;
use crate::clock::WallClock;
use crate::contract::*;

const MIN_SESSION: Duration = Duration::from_secs(1);

/// A log on tokio's paused clock.
fn simulated() -> (Arc<Embedded>, Fixture) {
    let log = Embedded::simulated(WallClock::Simulated { origin: tokio::time::Instant::now(), start: now() });
    (log.clone(), Fixture::new(log, MIN_SESSION))
}

fn opened(dir: &TempDir) -> (Arc<Embedded>, Fixture) {
    let log = Embedded::open(dir.path()).unwrap();
    (log.clone(), Fixture::new(log, MIN_SESSION))
}

/// The one number that `query` selects.
async fn number(log: &Embedded, query: &'static str) -> i64 {
    log.db.read(move |db| Ok(db.query_row(query, [], |row| row.get(0))?)).await.unwrap()
}

mod on_a_file {
    use super::*;

    async fn run(case: impl AsyncFnOnce(Fixture)) {
        let dir = TempDir::new().unwrap();
        case(opened(&dir).1).await;
    }
    crate::contract::suite!(
        #[tokio::test]
        run
    );
}

mod in_a_simulation {
    use super::*;

    async fn run(case: impl AsyncFnOnce(Fixture)) {
        case(simulated().1).await;
    }
    crate::contract::suite!(
        #[tokio::test(start_paused = true)]
        run
    );
}
