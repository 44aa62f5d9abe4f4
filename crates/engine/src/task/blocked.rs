//! A task that waits for something from outside: a schema, or the description of a topic.
//!
//! A **blocked** task has stopped exactly before the record that needs the reply, and its work up to there can be
//! sealed. The task has not failed: the error policy does not apply, nothing is counted, and the record cannot be
//! skipped. The caller reads [`Task::blocked_on`], does the I/O for as long as that takes, and calls [`Task::unblock`].

use super::{Reply, Request, StopReason, Task};
use anabranch_types::{Millis, Topic, TopicInfo};

impl Task {
    /// What the task needs in order to go on, if it is blocked. An edit or a demotion withdraws the request.
    pub fn blocked_on(&self) -> Option<&Request> {
        match &self.stop_reason {
            Some(StopReason::Blocked(request)) => Some(request),
            Some(StopReason::Failed(_)) | None => None,
        }
    }

    /// Answers [`Task::blocked_on`]. Work that was not sealed is done again, and the same record may then block on
    /// another request. A reply to any other request is ignored.
    pub fn unblock(&mut self, reply: Reply, now: Millis) {
        if !self.blocked_on().is_some_and(|request| reply.answers(request)) {
            return;
        }
        match reply {
            Reply::Schema(request, answer) => {
                self.shared.schemas.trim();
                self.shared.schemas.learn(request, answer);
            }
            Reply::Topic(topic, info) => self.learn_topic(topic, info, now),
        }
        // Operators keep what they have looked up, such as a topic's codec, so new ones must take their place.
        (self.stop_reason, self.shared.now) = (None, now);
        self.run_guarded(Self::rewind);
    }

    /// Adds a topic that `topic_from` has picked to the outbox, or notes why the topic cannot be written.
    fn learn_topic(&mut self, topic: Topic, info: Option<TopicInfo>, now: Millis) {
        let output = match info {
            _ if self.internal.internal.includes(&topic) => Err("is one of the application's internal topics"),
            Some(info) => Ok(self.shared.outbox.add(&topic, info)),
            None => Err("is a topic that does not exist"),
        };
        self.shared.outbox.routes.learn(topic, output, now);
    }
}
