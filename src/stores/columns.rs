//! The relay's types as SQLite values and rows. sqlx's derive macros would add a second build of sqlx.

use serde::de::{DeserializeOwned, IntoDeserializer};
use sqlx::encode::IsNull;
use sqlx::error::BoxDynError;
use sqlx::{Database, Decode, Encode, Sqlite, Type};

use crate::domain::audit::Action;
use crate::domain::journal::digest::SessionState;
use crate::ids::{AgentId, CallerId, ContextId, SessionId, TaskId};

macro_rules! text_column {
    ($id:ty, $to_text:path, $from_text:path) => {
        text_column!(@ $id, |id| Ok($to_text(id).to_owned()), |text| Ok($from_text(text)));
    };
    // A variant without fields, by its name in JSON.
    ($enum:ty) => {
        text_column!(@ $enum, name_of, variant_named);
    };
    (@ $id:ty, $to_text:expr, $from_text:expr) => {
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
                let text: Result<_, BoxDynError> = $to_text(self);
                <String as Encode<Sqlite>>::encode(text?, arguments)
            }
        }

        impl<'r> Decode<'r, Sqlite> for $id {
            fn decode(value: <Sqlite as Database>::ValueRef<'r>) -> Result<Self, BoxDynError> {
                <&str as Decode<Sqlite>>::decode(value).and_then($from_text)
            }
        }
    };
}

text_column!(SessionId, SessionId::as_str, SessionId::from);
text_column!(TaskId, TaskId::as_str, TaskId::from);
text_column!(ContextId, ContextId::as_str, ContextId::from);
text_column!(CallerId, CallerId::as_stored, CallerId::from_stored);
text_column!(AgentId, AgentId::as_str, AgentId::new);
text_column!(Action);
text_column!(SessionState);

fn name_of(variant: &impl serde::Serialize) -> Result<String, BoxDynError> {
    Ok(serde_json::from_value(serde_json::to_value(variant)?)?)
}

fn variant_named<T: DeserializeOwned>(name: &str) -> Result<T, BoxDynError> {
    Ok(T::deserialize(name.into_deserializer()).map_err(|error: serde::de::value::Error| error)?)
}

/// Reads each field from the column of its name.
macro_rules! from_row {
    ($type:ty { $($field:ident),* $(,)? }) => {
        impl sqlx::FromRow<'_, sqlx::sqlite::SqliteRow> for $type {
            fn from_row(row: &sqlx::sqlite::SqliteRow) -> sqlx::Result<Self> {
                Ok(Self { $($field: sqlx::Row::try_get(row, stringify!($field))?),* })
            }
        }
    };
}

pub(super) use from_row;
