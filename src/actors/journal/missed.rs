//! The events of the relay's own dsh that the journal has refused, and has yet to read again.

use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use crate::domain::journal::Batch;
use crate::ids::SessionId;

const MAX_SESSIONS: usize = 100_000;
/// Two sweeps. What has not come by then, dsh has lost.
const PATIENCE: Duration = Duration::from_mins(11);

#[derive(Default)]
pub struct Missed {
    seqs: HashMap<SessionId, RangeInclusive<u64>>,
    last_refusal: Option<Instant>,
}

impl Missed {
    pub fn refused(&mut self, batch: &Batch) {
        let Some(new) = seqs(batch).filter(|_| batch.followed) else { return };
        self.last_refusal = Some(Instant::now());
        if self.seqs.len() < MAX_SESSIONS {
            let known = self.seqs.entry(batch.header.id.clone()).or_insert(new.clone());
            *known = *known.start().min(new.start())..=*known.end().max(new.end());
        }
    }

    pub fn taken(&mut self, batch: &Batch) {
        let id = &batch.header.id;
        let Some((known, new)) = self.seqs.get_mut(id).and_then(|it| Some((it, seqs(batch)?)))
        else {
            return;
        };
        if new.contains(known.start()) {
            *known = new.end().saturating_add(1)..=*known.end();
        }
        if known.is_empty() {
            self.seqs.remove(id);
        }
    }

    pub fn has(&self, session_id: &SessionId) -> bool {
        self.seqs.contains_key(session_id)
    }

    pub fn count(&mut self, is_refusing: bool) -> u64 {
        if is_refusing {
            self.last_refusal = Some(Instant::now());
        }
        if self.last_refusal.take_if(|time| time.elapsed() > PATIENCE).is_some() {
            self.seqs.clear();
        }
        self.seqs.values().fold(0, |sum, seqs| sum.saturating_add(seqs.end() - seqs.start() + 1))
    }
}

fn seqs(batch: &Batch) -> Option<RangeInclusive<u64>> {
    let all = || batch.events.iter().map(|event| event.seq);
    Some(all().min()?..=all().max()?)
}
