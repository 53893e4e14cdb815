//! The ids of sessions, tasks, contexts, agents and callers, each a type of its own so that none passes for another.

use std::borrow::Borrow;
use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// Declares an id that is plain text in JSON and in SQL, and cheap to clone.
macro_rules! text_id {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(transparent)]
        pub struct $name(Arc<str>);

        impl $name {
            pub fn as_str(&self) -> &str {
                &self.0
            }

            pub fn is_empty(&self) -> bool {
                self.0.is_empty()
            }
        }

        impl PartialEq<str> for $name {
            fn eq(&self, text: &str) -> bool {
                *self.0 == *text
            }
        }

        impl PartialEq<&str> for $name {
            fn eq(&self, text: &&str) -> bool {
                *self.0 == **text
            }
        }

        impl Deref for $name {
            type Target = str;

            fn deref(&self) -> &str {
                &self.0
            }
        }

        impl Borrow<str> for $name {
            fn borrow(&self) -> &str {
                &self.0
            }
        }

        impl From<&str> for $name {
            fn from(text: &str) -> Self {
                Self(text.into())
            }
        }

        impl From<String> for $name {
            fn from(text: String) -> Self {
                Self(text.into())
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Debug::fmt(&self.0, f)
            }
        }
    };
}

text_id! {
    /// A dsh session, or a subagent of one.
    SessionId
}

text_id! {
    /// An A2A task. In a request, as in the protocol, an empty one is absent.
    TaskId
}

text_id! {
    /// An A2A context, which is unique only for its owner and its agent. In a request an empty one is absent.
    ContextId
}

/// An agent, as in `/agents/ID`.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(from = "String", into = "String")]
pub enum AgentId {
    /// `[agent]`, which has everything that was stored without an agent.
    #[default]
    Default,
    /// One of `[[agents]]`.
    Named(Arc<str>),
}

impl AgentId {
    const DEFAULT: &str = "default";

    pub fn new(id: &str) -> Self {
        if id == Self::DEFAULT { Self::Default } else { Self::Named(id.into()) }
    }

    pub fn as_str(&self) -> &str {
        self.name().unwrap_or(Self::DEFAULT)
    }

    pub fn name(&self) -> Option<&str> {
        if let Self::Named(name) = self { Some(name) } else { None }
    }

    pub fn is_default(&self) -> bool {
        *self == Self::Default
    }
}

impl From<String> for AgentId {
    fn from(id: String) -> Self {
        Self::new(&id)
    }
}

impl From<AgentId> for String {
    fn from(id: AgentId) -> Self {
        id.as_str().to_owned()
    }
}

impl fmt::Display for AgentId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_str().fmt(f)
    }
}

/// One dsh process, or an attached dsh, among those of this run of the relay.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct WorkerId(pub u64);

/// A dsh home, with the workers that run on it: an agent's, or one caller's in its sandbox.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct HomeId {
    pub agent: AgentId,
    /// `None` for an agent without a sandbox.
    pub caller: Option<CallerId>,
}

/// Who owns a task or a session.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum CallerId {
    /// The one caller of a relay without tokens.
    Anonymous,
    /// A token's name.
    Named(Arc<str>),
}

impl CallerId {
    /// Reads the form that [`Self::as_stored`] gives. No token has an empty name.
    pub fn from_stored(name: &str) -> Self {
        if name.is_empty() { Self::Anonymous } else { Self::Named(name.into()) }
    }

    /// The form in stored records, in hashes and in JSON, where the anonymous caller is empty text.
    pub fn as_stored(&self) -> &str {
        self.name().unwrap_or_default()
    }

    pub fn name(&self) -> Option<&str> {
        match self {
            Self::Anonymous => None,
            Self::Named(name) => Some(name),
        }
    }
}

impl Serialize for CallerId {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.as_stored())
    }
}

impl<'de> Deserialize<'de> for CallerId {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer).map(|name| Self::from_stored(&name))
    }
}
