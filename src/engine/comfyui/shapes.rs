//! The stored sizes that ComfyUI reads to detect a model, and whether a format changes them.

use super::catalogue::{Models, ShapeRead};
use super::patterns::Listed;
use crate::format::Packing;
use crate::model::recipe::Model;
use crate::support::error::Result;

/// The recipes' `columns_read` and `rows_read`, which add to what the catalogue knows.
pub(crate) struct ListedShapes<'a> {
    columns: Listed<'a>,
    rows: Listed<'a>,
}

impl<'a> ListedShapes<'a> {
    pub fn new(model: &'a Model, from_all_families: bool) -> Result<Self> {
        Ok(Self {
            columns: Listed::new(model, |recipe| &recipe.columns_read, from_all_families)?,
            rows: Listed::new(model, |recipe| &recipe.rows_read, from_all_families)?,
        })
    }
}

impl ShapeRead {
    pub(crate) fn of(key: &str, models: &Models, listed: Option<&ListedShapes>) -> Self {
        let known = models.shape_read(key);
        Self {
            columns: known.columns || listed.is_some_and(|listed| listed.columns.has(key)),
            rows: known.rows || listed.is_some_and(|listed| listed.rows.has(key)),
        }
    }

    /// Returns those of the sizes that are wrong in a weight that is stored as `packing`.
    pub(crate) fn changed_by(self, packing: &Packing) -> Self {
        Self {
            columns: self.columns && packing.scheme.bits() < 8,
            rows: self.rows && packing.stored_rows() != packing.rows,
        }
    }

    pub(crate) fn any(self) -> bool {
        self.columns || self.rows
    }
}
