//! The conversation as the model sees it: the messages that compaction and pruning have left.

use super::fact::{self, Fact};
use crate::dsh::event::RawEvent;

/// `events` are a log's message events, in order.
pub fn surviving(events: &[RawEvent]) -> Vec<Fact> {
    let mut surface: Vec<(u64, Fact)> = Vec::new();
    for event in events {
        let Ok(reading) = fact::read(event) else { continue };
        let place = |seq| surface.iter().position(|(known, _)| *known == seq);
        // A range is by position, since an earlier summary stands before events older than itself.
        let range =
            match reading.replaces.map(|range| (place(range.start_seq), place(range.end_seq))) {
                None => surface.len()..surface.len(),
                Some((start, Some(end))) => start.unwrap_or(0).min(end)..end + 1,
                // What it replaces is from before these events.
                Some((_, None)) => 0..0,
            };
        surface.splice(range, [(event.seq, reading.fact)]);
    }
    surface.into_iter().map(|(_, fact)| fact).collect()
}
