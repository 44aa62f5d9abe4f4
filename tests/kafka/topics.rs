//! Topics with settings of their own, and records that those refuse.
