//! Tells a task about the topics that `topic_from` picks, since the task cannot look them up itself.

use super::Task;
use anabranch_types::{Millis, Topic, TopicInfo};

impl Task {
    /// The topic that the next record picks, if the task must be told of it before it goes on.
    pub fn unknown_topic(&self) -> Option<&Topic> {
        self.failure.as_ref()?.unknown_topic.as_ref()
    }

    /// Answers [`Task::unknown_topic`], with None if the topic does not exist. Work that was not sealed is done again.
    pub fn learn_topic(&mut self, topic: Topic, info: Option<TopicInfo>, now: Millis) {
        if self.unknown_topic() != Some(&topic) {
            return;
        }
        let answer = match info {
            _ if self.internal.includes(&topic) => Err("is one of the application's internal topics"),
            Some(info) => Ok(self.shared.outbox.add(&topic, info)),
            None => Err("is a topic that does not exist"),
        };
        self.shared.outbox.routes.learn(topic, answer, now);
        (self.failure, self.shared.now) = (None, now);
        self.run_guarded(Self::rewind);
    }
}
