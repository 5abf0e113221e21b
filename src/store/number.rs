//! One value of any dtype, for code that converts, compares or reduces values.

use std::cmp::Ordering;
use std::fmt;
use std::num::ParseFloatError;
use std::str::FromStr;

use bytemuck::pod_read_unaligned as load;
use half::{bf16, f16};

use super::Dtype;

const SIGN: u64 = 1 << 63;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Number {
    Integer(i128),
    Float(f64),
}

impl Number {
    #[inline]
    pub fn whole(self) -> Option<i128> {
        match self {
            Self::Integer(integer) => Some(integer),
            Self::Float(float) => (float.fract() == 0.0).then_some(float as i128),
        }
    }

    #[inline(always)]
    pub fn float(self) -> f64 {
        match self {
            Self::Integer(integer) => integer as f64,
            Self::Float(float) => float,
        }
    }

    pub fn is_nan(self) -> bool {
        matches!(self, Self::Float(float) if float.is_nan())
    }

    pub fn compare(self, other: Self) -> Option<Ordering> {
        match (self, other) {
            (Self::Integer(left), Self::Integer(right)) => Some(left.cmp(&right)),
            _ => self.float().partial_cmp(&other.float()),
        }
    }
}

impl FromStr for Number {
    type Err = ParseFloatError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        (text.parse().map(Self::Integer)).or_else(|_| text.parse().map(Self::Float))
    }
}

impl fmt::Display for Number {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Integer(integer) => integer.fmt(formatter),
            Self::Float(float) => write!(formatter, "{float:?}"),
        }
    }
}

impl Dtype {
    /// The value that `bytes` start with.
    #[inline(always)]
    pub fn read(self, bytes: &[u8]) -> Number {
        use Number::{Float, Integer};
        match self {
            Self::Bool | Self::Uint8 => Integer(bytes[0].into()),
            Self::Uint16 => Integer(load::<u16>(&bytes[..2]).into()),
            Self::Uint32 => Integer(load::<u32>(&bytes[..4]).into()),
            Self::Uint64 => Integer(load::<u64>(&bytes[..8]).into()),
            Self::Int8 => Integer((bytes[0] as i8).into()),
            Self::Int16 => Integer(load::<i16>(&bytes[..2]).into()),
            Self::Int32 => Integer(load::<i32>(&bytes[..4]).into()),
            Self::Int64 => Integer(load::<i64>(&bytes[..8]).into()),
            Self::Float16 => Float(load::<f16>(&bytes[..2]).into()),
            Self::Bfloat16 => Float(load::<bf16>(&bytes[..2]).into()),
            Self::Float32 => Float(load::<f32>(&bytes[..4]).into()),
            Self::Float64 => Float(load(&bytes[..8])),
        }
    }

    /// Appends the value. `None` where it is no value of this type, or would become infinite.
    #[inline(always)]
    pub fn append(self, number: Number, out: &mut Vec<u8>) -> Option<()> {
        fn whole<T: TryFrom<i128>>(number: Number) -> Option<T> {
            number.whole()?.try_into().ok()
        }
        fn rounded<T: Copy + Into<f64>>(number: Number, round: fn(f64) -> T) -> Option<T> {
            let (wide, rounded) = (number.float(), round(number.float()));
            (wide.is_infinite() || !rounded.into().is_infinite()).then_some(rounded)
        }
        match self {
            Self::Bool => out.push(whole::<u8>(number).filter(|&bit| bit <= 1)?),
            Self::Uint8 => out.push(whole(number)?),
            Self::Uint16 => out.extend(whole::<u16>(number)?.to_le_bytes()),
            Self::Uint32 => out.extend(whole::<u32>(number)?.to_le_bytes()),
            Self::Uint64 => out.extend(whole::<u64>(number)?.to_le_bytes()),
            Self::Int8 => out.extend(whole::<i8>(number)?.to_le_bytes()),
            Self::Int16 => out.extend(whole::<i16>(number)?.to_le_bytes()),
            Self::Int32 => out.extend(whole::<i32>(number)?.to_le_bytes()),
            Self::Int64 => out.extend(whole::<i64>(number)?.to_le_bytes()),
            // Through float32 as torch goes, which also makes the result the same on every CPU.
            Self::Float16 => {
                out.extend(rounded(number, |wide| f16::from_f32(wide as f32))?.to_le_bytes());
            }
            Self::Bfloat16 => {
                out.extend(rounded(number, |wide| bf16::from_f32(wide as f32))?.to_le_bytes());
            }
            Self::Float32 => out.extend(rounded(number, |wide| wide as f32)?.to_le_bytes()),
            Self::Float64 => out.extend(number.float().to_le_bytes()),
        }
        Some(())
    }

    /// An integer that sorts as the value that `bytes` start with.
    #[inline(always)]
    pub fn order_key(self, bytes: &[u8]) -> u64 {
        match self.read(bytes) {
            Number::Integer(integer) if self == Self::Uint64 => integer as u64,
            Number::Integer(integer) => integer as u64 ^ SIGN,
            Number::Float(float) if float < 0.0 => !float.to_bits(),
            Number::Float(float) => float.to_bits() | SIGN,
        }
    }

    /// The lowest [`Dtype::order_key`] of a value that is at least `number`, which is not NaN.
    pub fn first_key_from(self, number: Number) -> u128 {
        self.first_key(number, Ordering::is_ge)
    }

    /// The same for a value that is above `number`.
    pub fn first_key_after(self, number: Number) -> u128 {
        self.first_key(number, Ordering::is_gt)
    }

    /// Takes a key next to `number`, and steps past it if its value does not pass.
    fn first_key(self, number: Number, passes: fn(Ordering) -> bool) -> u128 {
        const BEYOND: i128 = 1 << 66;
        let (key, against_number) = match (self.is_float(), number) {
            (true, _) => {
                let near = number.float();
                let exact = match number {
                    Number::Integer(integer) => (near as i128).cmp(&integer),
                    Number::Float(_) => Ordering::Equal,
                };
                (Self::Float64.order_key(&near.to_le_bytes()).into(), exact)
            }
            (false, Number::Integer(integer)) => (integer, Ordering::Equal),
            (false, Number::Float(float)) if float.floor() < float => {
                (float.floor() as i128, Ordering::Less)
            }
            (false, Number::Float(float)) => (float as i128, Ordering::Equal),
        };
        let offset = match self.is_float() || self == Self::Uint64 {
            true => 0,
            false => SIGN.into(),
        };
        (key.clamp(-BEYOND, BEYOND) + offset + i128::from(!passes(against_number))).max(0) as u128
    }

    /// The value that no other is below.
    pub fn lowest(self) -> Number {
        match self {
            _ if self.is_float() => Number::Float(f64::NEG_INFINITY),
            Self::Int8 | Self::Int16 | Self::Int32 | Self::Int64 => {
                Number::Integer(-1 << (8 * self.size() - 1))
            }
            _ => Number::Integer(0),
        }
    }
}
