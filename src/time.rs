//! Wall-clock time at the precision that dsh and A2A share.

use std::fmt;
use std::time::Duration;

use jiff::civil::Date;
use jiff::tz::TimeZone;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// Milliseconds since the Unix epoch. In JSON it is RFC 3339 text that ends in `Z`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Timestamp(pub i64);

impl Timestamp {
    pub fn now() -> Self {
        Self(jiff::Timestamp::now().as_millisecond())
    }

    /// In UTC.
    pub fn day(self) -> Date {
        let time = jiff::Timestamp::from_millisecond(self.0).unwrap_or_default();
        TimeZone::UTC.to_datetime(time).date()
    }

    pub fn start_of(day: Date) -> Self {
        Self(TimeZone::UTC.to_timestamp(day.into()).unwrap_or_default().as_millisecond())
    }

    pub fn plus(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(duration.as_millis().try_into().unwrap_or(i64::MAX)))
    }

    pub fn minus(self, duration: Duration) -> Self {
        Self(self.0.saturating_sub(duration.as_millis().try_into().unwrap_or(i64::MAX)))
    }

    /// Zero when `earlier` is not earlier, as after the clock was set back.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_millis(self.0.saturating_sub(earlier.0).try_into().unwrap_or(0))
    }
}

impl fmt::Display for Timestamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:.3}", jiff::Timestamp::from_millisecond(self.0).unwrap_or_default())
    }
}

impl Serialize for Timestamp {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Timestamp {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let time: jiff::Timestamp = String::deserialize(deserializer)?.parse().map_err(|_| {
            serde::de::Error::custom("expected an RFC 3339 time such as 2026-03-01T09:30:00Z")
        })?;
        // Rounding up keeps "at or after" filters exact for finer input.
        Ok(Self(time.as_millisecond() + i64::from(time.subsec_nanosecond() % 1_000_000 > 0)))
    }
}
