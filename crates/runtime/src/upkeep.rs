//! Starts what an instance does beside running tasks, and holds the smallest of those loops.

use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::sleep;

use super::backoff::Backoff;
use super::{Node, drain, globals, lag, sources, sweep};

const TIDY_EVERY: Duration = Duration::from_secs(5);

const PUBLISHING: &str = "write to the catalog";

pub fn start(node: &Arc<Node>, services: &mut JoinSet<()>) {
    let node = node.clone();
    services.spawn(async move {
        tokio::join!(
            publish(&node),
            sources::await_topics(&node),
            drain::watch(&node),
            tidy(&node),
            follow_progress(&node),
            lag::watch(&node),
            sweep::run(&node),
            globals::keep(&node),
            super::placement::keep(&node)
        );
    });
}

/// Puts each new definition in the catalog, so that a leader without the file can place its tasks.
async fn publish(node: &Node) {
    let mut backoff = Backoff::default();
    loop {
        let unpublished = node.board.until(|board| {
            let found: Vec<_> = board.unpublished().map(|(plan, changes)| (plan.clone(), changes)).collect();
            (!found.is_empty()).then_some(found)
        });
        let (plans, changes): (Vec<_>, Vec<_>) = unpublished.await.into_iter().unzip();
        match node.catalog.commit(&changes.concat(), Vec::new(), None).await {
            Ok(()) => {
                node.board.update(|board| board.published(&plans));
                node.journal.recovered(PUBLISHING);
                backoff = Backoff::default();
            }
            Err(error) => {
                node.journal.trouble(PUBLISHING, error);
                backoff.wait().await;
                // Another instance may have published the same, or the file may be gone.
                if node.board.lock().unpublished().next().is_none() {
                    node.journal.recovered(PUBLISHING);
                }
            }
        }
    }
}

async fn tidy(node: &Node) {
    node.board.until(|board| board.is_ready().then_some(())).await;
    loop {
        sources::check_all(node).await;
        sleep(TIDY_EVERY).await;
        node.advances.publish(node).await;
    }
}

async fn follow_progress(node: &Node) {
    loop {
        sleep(TIDY_EVERY).await;
        // Whoever needs the progress meets the same error, and reports it.
        let _ = node.progress.follow().await;
    }
}
