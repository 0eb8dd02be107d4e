"""A shop's inventory: a full load and two change files."""

FULL_LOAD = {
    "LOAD00000001.csv": """\
I,100,Furniture,Oak table,25,2022-03-01 09:51:39
I,101,Cosmetic,Hand cream,20,2022-03-01 10:14:58
I,102,Furniture,Bar stool,30,2022-03-01 11:51:40
I,103,Electronics,Radio,10,2022-03-01 11:51:40
I,104,Furniture,Bookshelf,50,2022-03-01 12:14:58
"""
}
FIRST_CHANGES = {
    "20220302-113401000.csv": """\
I,105,Garden,"Hose, 20 m",45,2022-03-02 11:33:10
U,102,Furniture,Bar stool,29,2022-03-02 11:33:20
U,102,Furniture,Bar stool,28,2022-03-02 11:33:20
D,103,Electronics,Radio,10,2022-03-02 11:33:30
"""
}
SECOND_CHANGES = {
    "20220302-113501000.csv": """\
U,102,Furniture,Bar stool,27,2022-03-02 11:34:40
U,104,Office,Bookshelf,48,2022-03-02 11:34:45
D,101,,,,
"""
}
