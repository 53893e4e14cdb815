//! What is known of task objects without asking GCS. An entry holds for one generation only.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::bucket::Generation;
use crate::stores::remote::Summary;

/// About 100,000 tasks.
const CAPACITY_BYTES: usize = 48 << 20;
const ENTRY_OVERHEAD: usize = 300;

#[derive(Clone)]
pub struct Known {
    pub generation: Generation,
    /// `None` for a record that cannot be read.
    pub summary: Option<Summary>,
}

#[derive(Default)]
pub struct Cache(Mutex<Entries>);

#[derive(Default)]
struct Entries {
    by_name: HashMap<String, Known>,
    bytes: usize,
}

impl Cache {
    pub fn get(&self, name: &str) -> Option<Known> {
        self.entries().by_name.get(name).cloned()
    }

    pub fn insert(&self, name: &str, known: Known) {
        let Entries { by_name, bytes } = &mut *self.entries();
        // Dropping the oldest would leave nothing for a listing that walks more than fits.
        if *bytes > CAPACITY_BYTES {
            let mut keep = true;
            by_name.retain(|_, _| {
                keep = !keep;
                keep
            });
            *bytes = by_name.iter().map(|(name, known)| weight(name, known)).sum();
        }
        *bytes += weight(name, &known);
        if let Some(replaced) = by_name.insert(name.to_owned(), known) {
            *bytes -= weight(name, &replaced);
        }
    }

    fn entries(&self) -> MutexGuard<'_, Entries> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn weight(name: &str, known: &Known) -> usize {
    let ids = known.summary.as_ref().map_or(0, |task| task.id.len() + task.context_id.len());
    ENTRY_OVERHEAD + name.len() + ids
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_cache_keeps_the_newest_entry_and_part_of_the_rest() {
        let cache = Cache::default();
        for number in 0..200 {
            let name = format!("{number}{}", "x".repeat(1 << 19));
            cache.insert(&name, Known { generation: Generation::absent(), summary: None });
            assert!(cache.get(&name).is_some());
        }
        assert!((48..=97).contains(&cache.entries().by_name.len()));
    }
}
