//! Every error that a browser can get from the gateway.

use crate::a2a::{A2aError, TRY_AGAIN};
use crate::actors::cluster::ClusterError;
use crate::actors::mailbox::Stopped;
use crate::actors::pool::ListError;
use crate::actors::worker::switchboard::StreamCut;
use crate::domain::budget::BudgetSpent;
use crate::dsh::{DshError, Refusal};
use crate::ids::SessionId;
use crate::services::peers::PeerError;
use crate::stores::{JournalError, StoreError};
use crate::text::excerpt;

pub const NO_SUCH_REQUEST: &str = "gateway/no-such-request";
pub const UNAVAILABLE: &str = "gateway/unavailable";

#[derive(Clone, Debug, thiserror::Error)]
pub enum GatewayError {
    #[error("{0}")]
    BadRequest(String),
    #[error("{0}")]
    TooLarge(String),
    #[error("{0}")]
    Forbidden(String),
    /// Also for someone else's session.
    #[error("session {:?} not found", excerpt(.0, 100))]
    NotFound(SessionId),
    /// Only other nodes get this.
    #[error("no such request waits here")]
    NoSuchRequest,
    #[error("the session id {0:?} is taken")]
    Taken(SessionId),
    #[error("{0}{TRY_AGAIN}")]
    Busy(String),
    #[error(transparent)]
    BudgetSpent(BudgetSpent),
    #[error("{0}{TRY_AGAIN}")]
    Unavailable(String),
    #[error(transparent)]
    Dsh(Refusal),
}

impl GatewayError {
    pub fn not_offered(name: &str) -> Self {
        Self::Forbidden(format!("{:?} is not offered by this gateway", excerpt(name, 100)))
    }

    pub fn no_agent() -> Self {
        Self::Forbidden("this token may use none of this route's agents".to_owned())
    }

    /// In dsh's error shape.
    pub fn refusal(&self) -> Refusal {
        let code = match self {
            Self::BadRequest(_) | Self::TooLarge(_) => "gateway/bad-request",
            Self::Forbidden(_) => "gateway/forbidden",
            Self::NotFound(_) => "session/not-found",
            Self::Taken(_) => "session/conflict",
            Self::Busy(_) => "gateway/rate-limited",
            Self::BudgetSpent(_) => "gateway/budget-spent",
            Self::Unavailable(_) => UNAVAILABLE,
            Self::NoSuchRequest => NO_SUCH_REQUEST,
            Self::Dsh(refusal) => return refusal.clone(),
        };
        Refusal { code: code.to_owned(), message: self.to_string() }
    }
}

impl From<DshError> for GatewayError {
    fn from(error: DshError) -> Self {
        match error {
            DshError::Refused(refusal) => Self::Dsh(refusal),
            DshError::Disabled => Self::Forbidden(error.to_string()),
            _ => Self::Unavailable(error.to_string()),
        }
    }
}

impl From<ListError> for GatewayError {
    fn from(error: ListError) -> Self {
        match error {
            ListError::Dsh(error) => error.into(),
            ListError::Store(error) => error.into(),
        }
    }
}

impl From<StreamCut> for GatewayError {
    fn from(error: StreamCut) -> Self {
        match error {
            StreamCut::LinkDown(cause) => cause.into(),
            StreamCut::FellBehind => Self::Unavailable(error.to_string()),
        }
    }
}

macro_rules! from_outages {
    ($($outage:ty),*) => {$(
        impl From<$outage> for GatewayError {
            fn from(error: $outage) -> Self {
                Self::Unavailable(error.to_string())
            }
        }
    )*};
}

from_outages!(StoreError, JournalError, ClusterError, PeerError, Stopped);

impl From<A2aError> for GatewayError {
    fn from(error: A2aError) -> Self {
        match error {
            A2aError::Busy(problem) => Self::Busy(problem),
            A2aError::BudgetSpent(spent) => Self::BudgetSpent(spent),
            A2aError::Unavailable(problem) => Self::Unavailable(problem),
            A2aError::TooLarge(problem) => Self::TooLarge(problem),
            other => Self::BadRequest(other.to_string()),
        }
    }
}
