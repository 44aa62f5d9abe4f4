//! Equality and order of values.

use std::cmp::Ordering;

use super::{ExactNumber, Value, ValueError};

impl PartialEq for Value {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Null, Self::Null) => true,
            (Self::Text(a), Self::Text(b)) => a == b,
            (Self::List(a), Self::List(b)) => **a == **b,
            (Self::Map(a), Self::Map(b)) => {
                a.fields().len() == b.fields().len() && a.fields().iter().all(|(name, item)| b.get(name) == Some(item))
            }
            (Self::Unreadable(a), Self::Unreadable(b)) => a == b,
            (Self::Optional(a), Self::Optional(b)) => a.as_deref() == b.as_deref(),
            _ => self.compare_scalars(other) == Some(Ordering::Equal),
        }
    }
}

impl Value {
    /// The order that `<` sees. `None` for NaN, and for types that have no order between them.
    #[inline]
    pub fn compare_scalars(&self, other: &Self) -> Option<Ordering> {
        match (self, other) {
            (Self::Int(a), Self::Int(b)) => Some(a.cmp(b)),
            (Self::Text(a), Self::Text(b)) => Some(a.cmp(b)),
            (Self::Bool(a), Self::Bool(b)) => Some(a.cmp(b)),
            (Self::Bytes(a), Self::Bytes(b)) => Some(a[..].cmp(b)),
            (Self::Timestamp(a), Self::Timestamp(b)) => Some(a.cmp(b)),
            (Self::Duration(a), Self::Duration(b)) => Some(a.cmp(b)),
            _ => self.compare_numbers(other),
        }
    }

    fn compare_numbers(&self, other: &Self) -> Option<Ordering> {
        let (a, b) = (self.to_double()?, other.to_double()?);
        if (self.is_long_decimal() || other.is_long_decimal())
            && let Some((a, b)) = ExactNumber::of(self).zip(ExactNumber::of(other))
        {
            return Some(a.compare(&b));
        }
        let is_exact = |value: &Self| match value {
            Self::Decimal(_) => true,
            Self::Number(number) => number.is_integer(),
            _ => false,
        };
        if (is_exact(self) || is_exact(other))
            && let Some((a, b)) = self.to_decimal().zip(other.to_decimal())
        {
            return Some(a.cmp(&b));
        }
        // Beyond 2^53 several integers share a double, so a tie is settled on the digits.
        Some(a.partial_cmp(&b)?.then_with(|| match (self, other) {
            (Self::Int(a), _) => i128::from(*a).cmp(&(b as i128)),
            (_, Self::Int(b)) => (a as i128).cmp(&i128::from(*b)),
            (Self::Number(a), Self::Number(b)) if a.is_integer() && b.is_integer() => {
                let (a, b) = (self.to_string(), other.to_string());
                let magnitudes = (a.len(), &a).cmp(&(b.len(), &b));
                if a.starts_with('-') { magnitudes.reverse() } else { magnitudes }
            }
            _ => Ordering::Equal,
        }))
    }

    /// The order of `min`, `max` and sorting: that of `<`, with null lowest and lists compared item by item.
    pub fn compare(&self, other: &Self) -> Result<Ordering, ValueError> {
        match (self, other) {
            (Self::Null, _) | (_, Self::Null) => Ok(other.is_null().cmp(&self.is_null())),
            (Self::List(a), Self::List(b)) => {
                let mut orders = a.iter().zip(b.iter()).map(|(a, b)| a.compare(b));
                orders.find(|order| *order != Ok(Ordering::Equal)).unwrap_or(Ok(a.len().cmp(&b.len())))
            }
            _ => self.compare_scalars(other).ok_or_else(|| self.incomparable(other)),
        }
    }

    /// The error for two values that have no order.
    pub fn incomparable(&self, other: &Self) -> ValueError {
        let name = |value: &Self| if value.to_double().is_some_and(f64::is_nan) { "NaN" } else { value.type_name() };
        ValueError::new(format!("cannot compare {} with {}", name(self), name(other)))
    }
}
