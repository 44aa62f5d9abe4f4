//! Merges concurrent calls into one request to the log.

use std::collections::BTreeMap;

use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;

use crate::{LogError, Recovery, Result};

/// How many callers one request serves at most.
const MAX_CALLERS: usize = 2_000;

type Call<Q, A> = (Vec<Q>, oneshot::Sender<Result<Vec<A>>>);

/// Keeps at most one request in flight. Every caller is served by a request that began after its call, so no answer is
/// older than the question.
pub struct RequestBatcher<Q, A> {
    calls: mpsc::UnboundedSender<Call<Q, A>>,
}

impl<Q: Clone + Send + 'static, A: Clone + Send + 'static> RequestBatcher<Q, A> {
    /// `request` gets one question for each distinct `subject`, and answers each in order.
    pub fn start<S, F>(
        services: &mut JoinSet<()>,
        subject: fn(&Q) -> S,
        request: impl Fn(Vec<Q>) -> F + Send + 'static,
    ) -> Self
    where
        S: Ord + Send + 'static,
        F: Future<Output = Result<Vec<Result<A>>>> + Send,
    {
        let (calls, mut queue) = mpsc::unbounded_channel::<Call<Q, A>>();
        services.spawn(async move {
            let mut callers = Vec::new();
            while queue.recv_many(&mut callers, MAX_CALLERS).await > 0 {
                let (mut places, mut questions) = (BTreeMap::new(), Vec::new());
                for question in callers.iter().flat_map(|(asked, _)| asked) {
                    places.entry(subject(question)).or_insert_with(|| {
                        questions.push(question.clone());
                        questions.len() - 1
                    });
                }
                let answers = request(questions).await;
                for (asked, reply) in callers.drain(..) {
                    let own =
                        |all: &Vec<Result<A>>| asked.iter().map(|one| all[places[&subject(one)]].clone()).collect();
                    // The caller may have lost interest.
                    let _ = reply.send(answers.as_ref().map_err(LogError::clone).and_then(own));
                }
            }
        });
        Self { calls }
    }

    /// The answers in order, or the first error among them.
    pub async fn ask(&self, questions: Vec<Q>) -> Result<Vec<A>> {
        if questions.is_empty() {
            return Ok(Vec::new());
        }
        let (reply, answer) = oneshot::channel();
        // A failed send drops `reply`, which the next line notices.
        let _ = self.calls.send((questions, reply));
        answer.await.unwrap_or_else(|_| Err(LogError::new(Recovery::Retry, "the instance is stopping")))
    }
}
