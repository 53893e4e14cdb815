//! Whether a caller's budget is spent.

use std::sync::LazyLock;
use std::time::Duration;

use jiff::civil::Date;
use regex::Regex;
use serde::{Deserialize, Serialize};

use crate::config::Budget;
use crate::time::Timestamp;

/// What a caller has used, estimates included. Its JSON travels between the nodes of a cluster.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Spending {
    pub tokens_today: u64,
    pub usd_this_month: f64,
}

/// How much of one budget is spent.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Standing {
    /// The name of its setting.
    pub budget: String,
    pub limit: f64,
    pub spent: f64,
    /// `None` for that of a task.
    pub resets_at: Option<Timestamp>,
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{message}")]
pub struct BudgetSpent {
    pub budget: String,
    pub resets_at: Option<Timestamp>,
    pub message: String,
}

impl Spending {
    pub fn plus(self, other: Self) -> Self {
        Self {
            tokens_today: self.tokens_today.saturating_add(other.tokens_today),
            usd_this_month: super::usage::rounded(self.usd_this_month + other.usd_this_month),
        }
    }

    /// Of each budget that is set, the one that resets last first.
    pub fn standings(self, budget: &Budget, task_tokens: u64, today: Date) -> Vec<Standing> {
        let after = |day: Date| Some(Timestamp::start_of(day).plus(Duration::from_hours(24)));
        let tokens = |limit: Option<u64>| limit.map(|limit| limit as f64);
        let all = [
            (
                "usd_per_month",
                budget.usd_per_month,
                self.usd_this_month,
                after(today.last_of_month()),
            ),
            (
                "tokens_per_day",
                tokens(budget.tokens_per_day),
                self.tokens_today as f64,
                after(today),
            ),
            ("tokens_per_task", tokens(budget.tokens_per_task), task_tokens as f64, None),
        ];
        let standing = |(budget, limit, spent, resets_at): (&str, Option<f64>, _, _)| {
            Some(Standing { budget: budget.to_owned(), limit: limit?, spent, resets_at })
        };
        all.into_iter().filter_map(standing).collect()
    }

    pub fn check(self, budget: &Budget, task_tokens: u64, today: Date) -> Result<(), BudgetSpent> {
        let spent =
            self.standings(budget, task_tokens, today).into_iter().find(|it| it.spent >= it.limit);
        spent.map_or(Ok(()), |it| Err(BudgetSpent::new(&it.budget, it.limit, it.resets_at)))
    }
}

impl BudgetSpent {
    fn new(budget: &str, limit: impl std::fmt::Display, resets_at: Option<Timestamp>) -> Self {
        let outlook = match resets_at {
            Some(time) => format!("it resets at {time}"),
            None => "it resets with the next task".to_owned(),
        };
        let message = format!("the budget {budget} of {limit} is spent; {outlook}");
        Self { budget: budget.to_owned(), resets_at, message }
    }

    /// Reads one back out of a text that quotes its message, as dsh's error for a refused model call does.
    pub fn find_in(text: &str) -> Option<Self> {
        static MESSAGE: LazyLock<Regex> = LazyLock::new(|| {
            Regex::new(r"the budget ([a-z_]{1,20}) of ([0-9.]{1,40}) is spent; it resets (?:at ([0-9T:.-]+Z)|with)")
                .expect("a valid pattern")
        });
        let found = MESSAGE.captures(text)?;
        let resets_at = found.get(3).and_then(|time| time.as_str().parse::<jiff::Timestamp>().ok());
        Some(Self::new(
            &found[1],
            &found[2],
            resets_at.map(|time| Timestamp(time.as_millisecond())),
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_budget_is_spent_at_its_limit_and_says_when_it_resets() {
        let budget = Budget {
            tokens_per_task: Some(10),
            tokens_per_day: Some(100),
            usd_per_month: Some(0.5),
        };
        let check = |task, tokens_today, usd_this_month| {
            Spending { tokens_today, usd_this_month }.check(
                &budget,
                task,
                jiff::civil::date(2028, 2, 28),
            )
        };
        assert_eq!(check(9, 99, 0.499), Ok(()));
        for (spent, message) in [
            (check(10, 99, 0.0), "tokens_per_task of 10 is spent; it resets with the next task"),
            (
                check(10, 100, 0.0),
                "tokens_per_day of 100 is spent; it resets at 2028-02-29T00:00:00.000Z",
            ),
            (
                check(10, 100, 0.5),
                "usd_per_month of 0.5 is spent; it resets at 2028-03-01T00:00:00.000Z",
            ),
        ] {
            let spent = spent.unwrap_err();
            assert_eq!(spent.message, format!("the budget {message}"));
            assert_eq!(
                BudgetSpent::find_in(&format!("402 {{\"message\":\"{spent}\"}}")),
                Some(spent)
            );
        }
        assert_eq!(BudgetSpent::find_in("Insufficient balance"), None);
    }
}
