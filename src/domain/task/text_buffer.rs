//! Text that grows by deltas, can be taken back, and remembers how much of it readers have seen.

#[derive(Debug, Default)]
pub struct TextBuffer {
    text: String,
    /// Goes between the texts of two model calls.
    separator: &'static str,
    /// The length that dsh's log vouches for. The rest is the call under way.
    committed: usize,
    /// Readers hold `text[..agreed]`, followed by `disputed`.
    agreed: usize,
    disputed: String,
}

#[derive(Debug, PartialEq)]
pub enum Change<'a> {
    Append(&'a str),
    /// Readers hold text that is no longer there. `fresh` is what follows the part that still is.
    Replace {
        whole: &'a str,
        fresh: &'a str,
    },
}

impl TextBuffer {
    pub fn new(separator: &'static str) -> Self {
        Self { separator, ..Self::default() }
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    pub fn push(&mut self, delta: &str) {
        if self.text.len() == self.committed && self.committed > 0 && !delta.is_empty() {
            self.text.push_str(self.separator);
        }
        self.text.push_str(delta);
    }

    /// Sets the text of the call under way, whatever was streamed of it.
    pub fn rewrite(&mut self, text: &str) {
        if self.agreed > self.committed {
            self.disputed.insert_str(0, &self.text[self.committed..self.agreed]);
            self.agreed = self.committed;
        }
        self.text.truncate(self.committed);
        self.push(text);
    }

    pub fn commit(&mut self, text: &str) {
        self.rewrite(text);
        self.keep();
    }

    /// Ends the call under way with the text that it has.
    pub fn keep(&mut self) {
        self.committed = self.text.len();
    }

    /// What readers must be told, at a cost that follows the change and not the whole text.
    pub fn take_change(&mut self) -> Option<Change<'_>> {
        let fresh = &self.text[std::mem::replace(&mut self.agreed, self.text.len())..];
        match fresh.strip_prefix(&std::mem::take(&mut self.disputed)) {
            Some("") => None,
            Some(rest) => Some(Change::Append(rest)),
            None => Some(Change::Replace { whole: &self.text, fresh }),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_commit_that_extends_the_deltas_is_an_append() {
        let mut transcript = TextBuffer::new("\n\n");
        transcript.push("one ");
        assert_eq!(transcript.take_change(), Some(Change::Append("one ")));
        transcript.commit("one two");
        assert_eq!(transcript.take_change(), Some(Change::Append("two")));
        transcript.commit("");
        assert_eq!(transcript.take_change(), None);
        transcript.push("three");
        assert_eq!(transcript.take_change(), Some(Change::Append("\n\nthree")));
    }

    #[test]
    fn withdrawn_text_takes_its_separator_along() {
        let mut transcript = TextBuffer::new("\n\n");
        transcript.commit("kept");
        transcript.push("lost");
        transcript.take_change();
        transcript.rewrite("");
        assert_eq!(transcript.take_change(), Some(Change::Replace { whole: "kept", fresh: "" }));
    }
}
