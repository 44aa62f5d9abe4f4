//! Keeps a reader for each topic of a source, because one schema id can stand for a different schema in each topic.

use anabranch_types::Topic;

#[derive(Clone)]
pub struct ByTopic<T> {
    /// The prototype, which is cloned for each new topic.
    unbound: T,
    /// The topic that was read last comes first.
    bound: Vec<(Topic, T)>,
}

impl<T: Clone> ByTopic<T> {
    pub fn new(unbound: T) -> Self {
        Self { unbound, bound: Vec::new() }
    }

    /// Drops the readers, so that each is bound again. Needed when the schemas have changed.
    pub fn clear(&mut self) {
        self.bound.clear();
    }

    /// The reader of `topic`. If there is none yet, a clone of the prototype is set up with `bind`.
    #[inline]
    pub fn of(&mut self, topic: &Topic, bind: impl FnOnce(&mut T)) -> &mut T {
        if self.bound.first().is_none_or(|(last, _)| last != topic) {
            self.turn_to(topic, bind);
        }
        &mut self.bound[0].1
    }

    #[cold]
    fn turn_to(&mut self, topic: &Topic, bind: impl FnOnce(&mut T)) {
        let at = self.bound.iter().position(|(known, _)| known == topic).unwrap_or_else(|| {
            let mut reader = self.unbound.clone();
            bind(&mut reader);
            self.bound.push((topic.clone(), reader));
            self.bound.len() - 1
        });
        self.bound.swap(0, at);
    }
}
