//! The assistant's message, which can only grow, made from a task's answer, which can be replaced.

use crate::domain::chat::without_spaces;

pub const UNCLEAR: &str = "That does not answer the agent's request, which is still waiting.";
pub const TOO_LATE: &str = "That request was no longer waiting, so your reply was not used.";
const WITHDRAWN: &str = "[The model's reply broke off. Here is the answer again.]";

/// Whether what a client has kept of an unfinished message can be of that answer.
pub fn is_start_of(kept: &str, answer: &str) -> bool {
    let last_try = kept.rsplit(WITHDRAWN).next().unwrap_or_default();
    let own = last_try.trim_start_matches(UNCLEAR).trim_start_matches(TOO_LATE);
    without_spaces(answer).starts_with(&without_spaces(own))
}

#[derive(Default)]
pub struct AssistantText {
    whole: String,
    /// How much of the answer earlier messages have.
    skipped: usize,
    /// Where in `whole` the answer begins.
    start: Option<usize>,
    notice: Option<&'static str>,
}

impl AssistantText {
    /// The notice comes before all else.
    pub fn new(skipped: usize, notice: Option<&'static str>) -> Self {
        Self { skipped, notice, ..Self::default() }
    }

    pub fn whole(&self) -> &str {
        &self.whole
    }

    /// Returns what was added.
    pub fn catch_up(&mut self, answer: &str, may_be_replaced: bool) -> String {
        let (before, answer) = (self.whole.len(), answer.get(self.skipped..).unwrap_or_default());
        let answer = if self.skipped > 0 { answer.trim_start() } else { answer };
        self.notice.take().map(|notice| self.add_paragraph(notice));
        let sent = self.start.map(|start| &self.whole[start..]);
        if may_be_replaced && sent.is_some_and(|sent| !answer.starts_with(sent)) {
            self.add_paragraph(WITHDRAWN);
            self.start = None;
        }
        match self.start {
            Some(start) => {
                self.whole.push_str(answer.get(self.whole.len() - start..).unwrap_or_default())
            }
            None if answer.is_empty() => {}
            None => {
                self.add_paragraph(answer);
                self.start = Some(self.whole.len() - answer.len());
            }
        }
        self.whole[before..].to_owned()
    }

    /// Returns what was added.
    pub fn add_paragraph(&mut self, text: &str) -> String {
        let added = format!("{}{text}", if self.whole.is_empty() { "" } else { "\n\n" });
        self.whole.push_str(&added);
        added
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn withdrawn_text_is_marked_and_earlier_messages_are_not_repeated() {
        let mut text = AssistantText::new("shown".len(), Some("Notice."));
        let steps = [
            ("shown", true),
            ("shown\n\nlo", false),
            ("shown\n\nlost", true),
            ("shown", true),
            ("shown\n\nnew", false),
        ];
        let added = steps.map(|(answer, is_replaced)| text.catch_up(answer, is_replaced));
        assert_eq!(added, ["Notice.", "\n\nlo", "st", &format!("\n\n{WITHDRAWN}"), "\n\nnew"]);
        assert_eq!(text.whole(), added.concat());
        assert!(is_start_of(text.whole(), "newer") && !is_start_of(text.whole(), "lost"));
    }
}
