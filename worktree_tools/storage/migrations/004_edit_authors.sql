-- An edit is now always proof of its author. Commands' run times explain the other changes.
DELETE FROM edits WHERE evidence = 'time' AND session != '';
ALTER TABLE edits DROP COLUMN evidence;
