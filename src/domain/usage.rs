//! The rows of the usage ledger. Their JSON is what `/usage` answers.

use std::collections::BTreeMap;

use jiff::civil::Date;
use serde::{Deserialize, Serialize};

use crate::config::Price;
use crate::dsh::event::Usage;
use crate::ids::{AgentId, CallerId};

/// No real call has more of one kind, and sums of these stay far within what the store holds.
const MAX_CALL_TOKENS: u64 = u32::MAX as u64;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Key {
    /// In UTC.
    pub day: Date,
    pub caller: CallerId,
    pub agent: AgentId,
    pub model: String,
}

impl Key {
    /// A longer name is cut.
    pub const MODEL_CHARACTERS: usize = 200;
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Amount {
    pub calls: u64,
    /// Without those of the cache.
    pub input_tokens: u64,
    pub cache_read_tokens: u64,
    pub cache_write_tokens: u64,
    pub output_tokens: u64,
    /// The sum of those four.
    pub total_tokens: u64,
    /// `None` if the model had no price.
    pub usd: Option<f64>,
    /// For replies that ended before the provider said what they used. Budgets count these too.
    pub estimated_tokens: u64,
    pub estimated_usd: f64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Row {
    #[serde(flatten)]
    pub key: Key,
    #[serde(flatten)]
    pub amount: Amount,
}

/// Which rows to show. Both days are inclusive.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Filter {
    pub from: Option<Date>,
    pub to: Option<Date>,
    pub caller: Option<CallerId>,
    pub agent: Option<AgentId>,
}

impl Amount {
    /// With no call counted.
    pub fn reported(usage: Usage, price: Option<&Price>) -> Self {
        let Usage { input_tokens, output_tokens, cache_read_tokens, cache_write_tokens, .. } =
            usage;
        let counts =
            [Some(input_tokens), cache_read_tokens, cache_write_tokens, Some(output_tokens)];
        let counts = counts.map(|count| count.unwrap_or(0).min(MAX_CALL_TOKENS));
        let usd = price.map(|price| {
            let prices = [price.input, price.of_cache_read(), price.of_cache_write(), price.output];
            counts.iter().zip(prices).map(|(count, price)| *count as f64 * price / 1e6).sum()
        });
        let ([input_tokens, cache_read_tokens, cache_write_tokens, output_tokens], total_tokens) =
            (counts, counts.iter().sum());
        Self {
            input_tokens,
            cache_read_tokens,
            cache_write_tokens,
            output_tokens,
            total_tokens,
            usd,
            ..Self::default()
        }
    }

    pub fn estimated(usage: Usage, price: Option<&Price>) -> Self {
        let Self { total_tokens, usd, .. } = Self::reported(usage, price);
        Self {
            estimated_tokens: total_tokens,
            estimated_usd: usd.unwrap_or(0.0),
            ..Self::default()
        }
    }

    /// The calls and the reported tokens, in the order of the fields.
    pub fn counts(self) -> [u64; 6] {
        [
            self.calls,
            self.input_tokens,
            self.cache_read_tokens,
            self.cache_write_tokens,
            self.output_tokens,
            self.total_tokens,
        ]
    }

    pub fn plus(self, other: Self) -> Self {
        Self {
            calls: self.calls + other.calls,
            input_tokens: self.input_tokens + other.input_tokens,
            cache_read_tokens: self.cache_read_tokens + other.cache_read_tokens,
            cache_write_tokens: self.cache_write_tokens + other.cache_write_tokens,
            output_tokens: self.output_tokens + other.output_tokens,
            total_tokens: self.total_tokens + other.total_tokens,
            usd: self.usd.into_iter().chain(other.usd).reduce(|a, b| a + b).map(rounded),
            estimated_tokens: self.estimated_tokens + other.estimated_tokens,
            estimated_usd: rounded(self.estimated_usd + other.estimated_usd),
        }
    }
}

/// To a billionth, which hides what adding floats leaves over.
pub fn rounded(usd: f64) -> f64 {
    (usd * 1e9).round() / 1e9
}

/// Amounts by their keys.
#[derive(Debug, Default)]
pub struct Totals(BTreeMap<Key, Amount>);

impl Totals {
    pub fn add(&mut self, Row { key, amount }: Row) {
        let total = self.0.entry(key).or_default();
        *total = total.plus(amount);
    }

    /// In the order of day, caller, agent and model.
    pub fn rows(&self) -> impl Iterator<Item = Row> {
        self.0.iter().map(|(key, amount)| Row { key: key.clone(), amount: *amount })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cached_input_costs_as_much_as_other_input_unless_it_has_a_price() {
        let usage = Usage {
            input_tokens: 1000,
            output_tokens: 100,
            cache_read_tokens: Some(2000),
            cache_write_tokens: Some(500),
            reasoning_tokens: Some(50),
        };
        let price = Price { input: 1.0, output: 10.0, cache_read: Some(0.1), cache_write: None };
        let sum = Amount::reported(usage, Some(&price)).plus(Amount::reported(usage, None));
        assert_eq!((sum.total_tokens, sum.usd), (7200, Some(0.0027)));
        assert_eq!(Amount::reported(usage, None).usd, None);
    }
}
