//! The ids as SQLite values: all are text.

use sqlx::encode::IsNull;
use sqlx::error::BoxDynError;
use sqlx::{Database, Decode, Encode, Sqlite, Type};

use crate::ids::{AgentId, CallerId, ContextId, SessionId, TaskId};

macro_rules! text_column {
    ($id:ty, $to_text:path, $from_text:path) => {
        impl Type<Sqlite> for $id {
            fn type_info() -> <Sqlite as Database>::TypeInfo {
                <str as Type<Sqlite>>::type_info()
            }
        }

        impl Encode<'_, Sqlite> for $id {
            fn encode_by_ref(
                &self,
                arguments: &mut <Sqlite as Database>::ArgumentBuffer,
            ) -> Result<IsNull, BoxDynError> {
                <&str as Encode<Sqlite>>::encode($to_text(self), arguments)
            }
        }

        impl<'r> Decode<'r, Sqlite> for $id {
            fn decode(value: <Sqlite as Database>::ValueRef<'r>) -> Result<Self, BoxDynError> {
                <&str as Decode<Sqlite>>::decode(value).map($from_text)
            }
        }
    };
}

text_column!(SessionId, SessionId::as_str, SessionId::from);
text_column!(TaskId, TaskId::as_str, TaskId::from);
text_column!(ContextId, ContextId::as_str, ContextId::from);
text_column!(CallerId, CallerId::as_stored, CallerId::from_stored);
text_column!(AgentId, AgentId::as_str, AgentId::new);
