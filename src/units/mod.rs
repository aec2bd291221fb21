//! Quantities with a unit or a range, checked once where they are made.
