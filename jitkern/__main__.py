from jitkern._cli import main

main()
