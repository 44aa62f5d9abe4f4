//! Starts the instance's background loops, and holds those that are too small for a module of their own.

use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::sleep;

use super::backoff::Backoff;
use super::{RuntimeContext, drain, globals, lag, sources, state_cleaner};

const TIDY_EVERY: Duration = Duration::from_secs(5);

const PUBLISHING: &str = "write to the catalog";

pub fn start(context: &Arc<RuntimeContext>, services: &mut JoinSet<()>) {
    let context = context.clone();
    services.spawn(async move {
        tokio::join!(
            publish(&context),
            super::history::record(&context),
            super::redrive::feed(&context),
            sources::await_topics(&context),
            drain::watch(&context),
            super::rebuild::run(&context),
            tidy(&context),
            follow_progress(&context),
            lag::watch(&context),
            super::measures::watch(&context),
            super::failed_input::watch(&context),
            super::upgrade::watch(&context),
            state_cleaner::run(&context),
            globals::keep(&context),
            super::placement::keep(&context)
        );
    });
}

/// Puts each new definition in the catalog, so that a leader without the file can place its tasks.
async fn publish(context: &RuntimeContext) {
    let mut backoff = Backoff::default();
    loop {
        let unpublished = context.instance.until(|instance| {
            let unpublished = instance.members.registry().unpublished();
            let found: Vec<_> = unpublished.map(|(definition, changes)| (definition.plan.clone(), changes)).collect();
            (!found.is_empty()).then_some(found)
        });
        let (plans, mut changes): (Vec<_>, Vec<_>) = unpublished.await.into_iter().unzip();
        // B2: the description that is replaced is the only record of the logic that the state has had until now.
        for plan in &plans {
            changes.push(context.catalog(|catalog| catalog.mixed_by_revision(plan.name(), plan.description())));
        }
        let published = async {
            let passed_letters = context.pass_letters_of_predecessors(&plans).await?;
            context.catalog.commit(&[changes.concat(), passed_letters].concat(), Vec::new(), None).await
        };
        match published.await {
            Ok(()) => {
                context.instance.update(|instance| {
                    for plan in &plans {
                        instance.members.published(plan.name(), plan.layout_id(), plan.revision());
                    }
                });
                context.event_log.recovered(PUBLISHING);
                backoff = Backoff::default();
            }
            Err(error) => {
                context.event_log.trouble(PUBLISHING, error);
                backoff.wait().await;
                // Another instance may have published the same, or the file may be gone.
                if context.instance.lock().members.registry().unpublished().next().is_none() {
                    context.event_log.recovered(PUBLISHING);
                }
            }
        }
    }
}

/// At intervals, checks the sources for new partitions and publishes the committed offsets.
async fn tidy(context: &RuntimeContext) {
    context.instance.until(|instance| instance.members.is_ready().then_some(())).await;
    loop {
        sources::check_all(context).await;
        sleep(TIDY_EVERY).await;
        context.committed_offsets.publish(context).await;
    }
}

async fn follow_progress(context: &RuntimeContext) {
    loop {
        sleep(TIDY_EVERY).await;
        // Whoever needs the progress meets the same error, and reports it.
        let _ = context.progress.follow().await;
    }
}
