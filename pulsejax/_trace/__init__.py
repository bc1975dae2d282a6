"""From a function to one flat graph whose sizes are expressions in the length T."""
