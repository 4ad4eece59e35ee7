"""Small tables: results, id lists, regions, panels and clocks."""
