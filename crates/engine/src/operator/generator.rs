//! `generate`: makes records as a producer would have written them.

use std::sync::Arc;

use crate::expr::{Env, EvalBudget, Expr, Shape};
use crate::format::{self, Codec, KeyFormat};
use crate::record::{Body, ValueError};
use anabranch_types::Millis;

/// A compiled `generate`. It is not an operator: the task asks it for each record, and hands the record to the source.
pub struct Generator {
    pub every: Millis,
    pub partitions: u32,
    pub count: Option<u64>,
    pub key: Option<Expr>,
    pub value: Shape,
    pub codec: Arc<dyn Codec>,
    pub key_format: KeyFormat,
}

impl Generator {
    /// The key and value of the record numbered `sequence`.
    pub fn make(&self, sequence: i64, time: Millis) -> Result<[Option<Vec<u8>>; 2], ValueError> {
        let budget = EvalBudget::default();
        let env = Env { sequence, timestamp: time, ..Env::new(&budget) };
        let (mut key, mut buffer) = (Vec::new(), Vec::new());
        let has_key = self.key.as_ref().map_or(Ok(false), |expr| expr.eval(&env)?.write_key(&mut key))?;
        let key = self.key_format.encode(has_key.then_some(&key), &mut buffer)?.map(<[u8]>::to_vec);
        let value = self.value.eval(&env)?;
        Ok([key, format::encode(&*self.codec, &Body::Owned(&value), &mut buffer)?.map(<[u8]>::to_vec)])
    }
}
